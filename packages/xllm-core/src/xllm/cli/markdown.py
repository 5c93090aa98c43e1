"""Markdown for the terminal that loses none of a model's text.

Models mix Markdown with code and formulas that only look like it. So HTML, entities, backslashes,
links and underscores stay as they were written, and so does any block that rendering would cut.
"""

import re
from collections import Counter
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines
from rich.text import Text

_PARSER = (
    MarkdownIt()
    .enable(["strikethrough", "table"])
    .disable(["autolink", "entity", "escape", "image", "link", "reference"])
    .disable(["html_block", "html_inline"])
)
_MARKUP = set("*`~#>|-:=.")
"""The characters that rendering may turn into styles, rules, bullets and borders."""

# The two characters around an opening marker, and those around a closing one, in prose.
# `a*b*c`, `*.py or src/*` and `"*" or "*"` have others.
_PROSE_OPENING = re.compile(r"""[^!-~][^.,/)]|[("'\[][^.,/)\]"']""")
_PROSE_CLOSING = re.compile(r"[^/\\(][^A-Za-z0-9_(/\\*]")

_NOT_A_QUOTE = re.compile(r" *>[^ ]")  # such as Python's prompt, or `>=`


class LosslessMarkdown:
    """A rich renderable of Markdown text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        source_lines = self._text.split("\n")
        for index, block in enumerate(_blocks(_PARSER.parse(self._text))):
            first, end = block[0].map or (0, 0)
            if index:
                yield Segment.line()
            lines = _render(block, source_lines[first:end], console, options)
            yield SegmentLines(lines, new_lines=True)


class _Block(Markdown):
    """rich's rendering of tokens that are parsed already."""

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("")
        self.parsed = tokens


def _blocks(tokens: list[Token]) -> Iterator[list[Token]]:
    """The tokens of each top-level paragraph, list, table and so on."""
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def _render(
    block: list[Token], source: list[str], console: Console, options: ConsoleOptions
) -> list[list[Segment]]:
    text = "\n".join(source).rstrip()
    options = options.update(height=None)
    if not _only_looks_like_markdown(block[0], source):
        for token in block:
            _keep_literal_text(token.children or [])
        lines = console.render_lines(_Block(block), options, pad=False)
        if _shows_everything(block, text, lines):
            return lines[1:] if lines and not lines[0] else lines  # rich opens some with a gap
    return console.render_lines(Text(text), options, pad=False)


def _only_looks_like_markdown(opening: Token, source: list[str]) -> bool:
    if opening.type == "blockquote_open":
        return any(map(_NOT_A_QUOTE.match, source))
    if opening.type == "paragraph_open":  # code without a fence, whose indentation matters
        return any(line.startswith(("  ", "\t")) for line in source)
    if opening.type == "table_open":  # cells beyond the header's would be dropped
        separators = [line.strip().strip("|").count("|") for line in source]
        return max(separators) > separators[1]
    return False


def _keep_literal_text(inline: list[Token]) -> None:
    """Keep line breaks, and turn emphasis that is not prose back into its characters."""
    tokens = [token for token in inline if token.type != "text" or token.content]
    for index, token in enumerate(tokens):
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.nesting == 1:
            closing = index + 1
            while tokens[closing].level > token.level:
                closing += 1
            opens_prose = _PROSE_OPENING.match(_around(tokens, index))
            closes_prose = _PROSE_CLOSING.match(_around(tokens, closing))
            if "_" in token.markup or not (opens_prose and closes_prose):
                _make_text(token)
                _make_text(tokens[closing])


def _around(tokens: list[Token], index: int) -> str:
    """The character before a token and the one after it. What is not text counts as a space."""

    def text_at(position: int) -> str:
        is_text = 0 <= position < len(tokens) and tokens[position].type == "text"
        return tokens[position].content if is_text else " "

    return text_at(index - 1)[-1] + text_at(index + 1)[0]


def _make_text(marker: Token) -> None:
    marker.type = "text"
    marker.content = marker.markup
    marker.nesting = 0


def _shows_everything(block: list[Token], source: str, lines: list[list[Segment]]) -> bool:
    """False if, say, a list was renumbered or a narrow table was cut."""
    missing = Counter(source)
    missing.subtract("".join(segment.text for line in lines for segment in line))
    for token in block:
        if token.type == "fence" and re.fullmatch(r"[\w+#-]+", token.info.strip()):
            missing.subtract(token.info)  # the language, which shows as highlighting
    return all(character in _MARKUP or character.isspace() for character in +missing)
