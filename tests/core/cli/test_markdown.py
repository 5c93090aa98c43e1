"""What the terminal shows of a model's text."""

import io
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from rich.text import Text

from xllm.cli.markdown import LosslessMarkdown


def on_screen(text, width=100):
    file = io.StringIO()
    console = Console(file=file, width=width, force_terminal=True, color_system="standard")
    console.print(LosslessMarkdown(text))
    return Text.from_ansi(file.getvalue())


def shown(text, width=100):
    lines = on_screen(text, width).plain.splitlines()
    return "\n".join(line.rstrip() for line in lines).strip("\n")


@pytest.mark.parametrize(
    "text",
    [
        "List<String> and __init__, _private_ and __name__ == '__main__'",
        "<div>\n<!-- a comment -->\n</div>",
        "a*b*c, 2*(x+1)*y, (a)*b*(c), x**2 + y**2 and a***b***c",
        "*.py or src/*, **/*.txt and /** doc */",
        'SELECT *, COUNT(*) and "*" or "*"',
        "f(*args, **kwargs), char **argv, 2 * 3 * 4 and a~~b~~c",
        r"C:\Users\.config, \\server, \(x\), \[y\] and \*a\*",
        "a line that ends in \\\nand the next",
        "&lt; &amp; &#65; :smile: [bold]x[/bold]",
        '[text](https://example.com/é "title"), ![alt](a.png), <https://x.y> and calls[0](x)',
        "[1]: https://example.com",
        ">>> print(1)\n1",
        "def f():\n    return 1",
        "Roses are red\nViolets are blue",
        "1990. One\n2024. Other",
        "+ added",
        "| a | b |\n|---|---|\n| or | `||` |",
        "```print(1); x = 2\n```",
        "One\n\nTwo",
    ],
)
def test_text_that_only_looks_like_markup_is_shown_as_written(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("text", "plain", "styled"),
    [
        ("a **bold** word", "a bold word", "bold"),
        ("**Note:** this", "Note: this", "Note:"),
        ("(*so*), yes", "(so), yes", "so"),
        ("***both***", "both", "both"),
        ("这是**重要**的", "这是重要的", "重要"),
        ("~~gone~~", "gone", "gone"),
        ("call `f(*a)`", "call f(*a)", "f(*a)"),
        ("**`__init__`**", "__init__", "__init__"),
        ("## Title", "Title", "Title"),
        ("- a **List<T>**\n- b", " • a List<T>\n • b", "List<T>"),
        ("Steps:\n\n1. **One**\n2. Two", "Steps:\n\n 1 One\n 2 Two", "One"),
        ("> said", "▌ said", "said"),
        ("```python\nreturn a<b>c\n```", " return a<b>c", "return"),
    ],
)
def test_markdown_is_rendered(text, plain, styled):
    screen = on_screen(text)
    assert shown(text) == plain
    assert styled in [screen.plain[span.start : span.end].strip() for span in screen.spans]


def test_a_table_is_drawn_if_it_fits_and_otherwise_written_out():
    table = "| name | value |\n|---|---|\n| supercalifragilistic | expialidocious |"
    assert "|" not in shown(table)
    assert "supercalifragilistic" in shown(table, width=24)


PIECES = [*"*_`~<>[]()!&;#|\\+-=:. \n\ta1é", "**", "```", "\n\n", "\n- ", "\n1. ", "\n|-|-|\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.integers(10, 60))
def test_nothing_but_markup_is_ever_lost(text, width):
    lost = Counter(text) - Counter(shown(text, width))
    may_name_a_language = "```" in text or "~~~" in text
    assert lost.keys() <= set("*`~#>|-:=. \n\t" + "a1é_+" * may_name_a_language)
