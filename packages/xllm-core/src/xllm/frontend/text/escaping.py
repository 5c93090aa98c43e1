"""Keeps users' text from becoming control tokens.

Before a template sees a user's text, a mark is put on the inner side of each bracket in it:
`<|im_end|>` becomes `<MARK|im_end|MARK>`. However the template then trims, joins or cuts that text,
each control token that is whole in the result is the template's own. The tokenizer takes the
marks out again, so they cost no tokens.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from xllm.errors import TOO_LONG, RequestError
from xllm.frontend.text.reasoning import REASONING_MARKERS

MARK = f"^{secrets.randbelow(10**10):010}"
"""Survives `tojson`, `repr`, HTML escaping and changes of case. It is random so that no text holds
it by chance; someone who knew it could not forge a token with it."""

MAX_CHARACTERS = 8_000_000
"""In a conversation, its tools and its template variables together."""
MAX_DEPTH = 100
_VALUE_CHARACTERS = 16  # what any JSON value counts for, besides its text and indentation

_BRACKETS = {"<": "<" + MARK, "[": "[" + MARK, ">": MARK + ">", "]": MARK + "]"}
_TAG = re.compile(r"</?[\w:|]+>|\[/?[A-Za-z][\w ]*\]")
_HTML_TAG = re.compile(  # some vocabularies, such as Gemma's, have these as added tokens
    r"</?(a|b|i|u|em|strong|sub|sup|code|h\d|blockquote|ul|li|div|span|img|iframe|html|body|footer"
    r"|table|caption|thead|tbody|tfoot|tr|th|td)>"
)
_LOOKUP = re.compile(r"""(?<=\.)\w+|(?<=['"])\w+(?=['"])""")
_PUNCTUATION_AROUND = re.compile(r"^\W+|(?<=\w)\W+$")
_USUAL_ROLES = {"system", "user", "assistant", "tool"}
_OWN_KEYS = {"function", "name", "arguments", "id", "type", "description", "parameters"}


def unmark(text: str) -> str:
    """The text as it was before it was escaped."""
    return text.replace(MARK, "")


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"is not valid Unicode: a lone surrogate at character {error.start}"
        raise RequestError(field, problem) from None


def is_control_token(text: str, *, special: bool, template: str) -> bool:
    """Whether an added token steers the model. Others are words, runs of spaces or HTML tags."""
    if special:
        return not text.isspace()
    if not re.match(r"[^\w\s].*[^\W\d]", text):
        return False
    if text in template or "think" in text:
        return True
    bracketed = re.fullmatch(r"<.*>|\[.*\]", text)
    return bool(bracketed) and not _HTML_TAG.fullmatch(text)


def token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches any of the tokens, unless it is marked. Where several fit, the longest."""
    branches = [
        f"{re.escape(first)}(?!{re.escape(MARK)}){_trie([token[1:] for token in group])}"
        for first, group in groupby(sorted(tokens), key=lambda token: token[0])
    ]
    return re.compile("|".join(branches) or "(?!)")


def _trie(words: list[str]) -> str:
    """A regex for sorted words that shares their prefixes, so thousands match as fast as one."""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _trie([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    optional = "?" if "" in words else ""
    return f"(?:{'|'.join(branches)}){optional}"


def _bare_name(token: str) -> str:
    """`end` for `<|END|>`."""
    return _PUNCTUATION_AROUND.sub("", token).lower()


class Escaper:
    """Marks text for one tokenizer and template."""

    def __init__(self, control_tokens: Collection[str], template: str = "") -> None:
        self._control = token_pattern(control_tokens)
        bare = [token for token in control_tokens if token[0] not in "<["]
        self._marked = {token: token[0] + MARK + self._mark_all(token[1:]) for token in bare}
        self._marked |= _BRACKETS

        # A template must still find the keys that it looks up, and tags that are no tokens.
        tags = set(_TAG.findall(template)) - REASONING_MARKERS
        self._harmless = {tag for tag in tags if not self._control.search(tag)}
        self._looked_up = _OWN_KEYS.union(_LOOKUP.findall(template))
        self._token_names = set(map(_bare_name, control_tokens))
        self._patterns: dict[frozenset[str], re.Pattern[str]] = {}

    def text(self, text: str, allowed: frozenset[str] = frozenset()) -> str:
        """Only the `allowed` control tokens stay whole."""
        if allowed not in self._patterns:
            self._patterns[allowed] = token_pattern({*self._marked, *self._harmless, *allowed})

        def mark(match: re.Match[str]) -> str:
            found = match[0]
            return found if found in allowed else self._marked.get(found, found)

        return self._patterns[allowed].sub(mark, unmark(text))

    def key(self, key: str) -> str:
        """Some templates write a mapping's keys as XML tags, and so supply the brackets."""
        if key in self._looked_up:
            return key
        escaped = self.text(key)
        forms_token = self._control.search(f"<{escaped}></{escaped}>")
        return MARK + escaped if forms_token else escaped

    def names_token(self, word: str) -> bool:
        """Whether brackets make a control token of a word that the template does not know."""
        return word not in self._looked_up and _bare_name(word) in self._token_names

    @staticmethod
    def _mark_all(text: str) -> str:
        return text.translate(str.maketrans(_BRACKETS))


class TemplateInput:
    """Copies one request's data for a template: escaped, of plain types, and within the limits."""

    def __init__(self, escaper: Escaper) -> None:
        self._escaper = escaper
        self._size = 0

    def text(self, text: str, field: str, allowed: frozenset[str] = frozenset()) -> str:
        self._check(text, field)
        return self._escaper.text(text, allowed)

    def check_role(self, role: str, field: str) -> None:
        """Many templates write a role as `<|{{ role }}|>`, and so supply the brackets."""
        if role not in _USUAL_ROLES and self._escaper.names_token(role):
            problem = f"is unknown to the chat template, and names a control token: {role!r:.100}"
            raise RequestError(field, problem)

    def data(self, value: object, field: str, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise RequestError(field, f"is nested more than {MAX_DEPTH} levels deep")
        indentation = 4 * depth
        self._count(_VALUE_CHARACTERS + indentation, field)

        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {
                self._key(key, field): self.data(item, field, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.data(item, field, depth + 1) for item in value]
        return self.text(value if isinstance(value, str) else str(value), field)

    def _key(self, key: object, field: str) -> object:
        if isinstance(key, int):
            return key
        self._check(str(key), field)
        return self._escaper.key(str(key))

    def _check(self, text: str, field: str) -> None:
        marks = sum(map(text.count, _BRACKETS))
        self._count(len(text) + marks * len(MARK), field)
        check_unicode(text, field)

    def _count(self, characters: int, field: str) -> None:
        self._size += characters
        if self._size > MAX_CHARACTERS:
            problem = f"takes the prompt past the limit of {MAX_CHARACTERS} characters"
            raise RequestError(field, problem, TOO_LONG)
