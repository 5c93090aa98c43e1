"""A streaming reader of values as Python writes them, and as Gemma does. Nothing is evaluated.

It raises `ValueError` at whatever is no such value, or could not be sent on as JSON.
"""

import codecs
import re
from typing import Any

from xllm.frontend.text.scanner import Reading, Scanner, require
from xllm.frontend.text.tool_arguments import MAX_DEPTH, load_word

GEMMA_QUOTE = '<|"|>'

_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_CLOSING = {"[": "]", "(": ")"}
_WORD_RUN = re.compile(r"[\w.+$@-]*")
_PLAIN_RUN = re.compile(r"""[^"'\\]*""")
_ESCAPE = re.compile(
    r"""\\(?:U[0-9a-fA-F]{8}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[0-7]{1,3}|[abfnrtv\\'"\n])"""
)


def read_members(
    scanner: Scanner, separator: str, end: str, depth: int = 1
) -> Reading[dict[str, Any]]:
    """Keys, with or without quotes, and their values, up to the closing bracket `end`."""
    members: dict[str, Any] = {}
    while not (yield from scanner.accept_word(end)):
        key = yield from _read_key(scanner)
        require(key not in members)
        yield from scanner.expect(separator)
        members[key] = yield from _read_value(scanner, depth)
        yield from _read_comma(scanner, end)
    return members


def _read_items(scanner: Scanner, end: str, depth: int) -> Reading[list[Any]]:
    items = []
    while not (yield from scanner.accept_word(end)):
        items.append((yield from _read_value(scanner, depth)))
        yield from _read_comma(scanner, end)
    return items


def _read_comma(scanner: Scanner, end: str) -> Reading[None]:
    require((yield from scanner.accept_word(",")) or (yield from scanner.peek(end)))


def _read_key(scanner: Scanner) -> Reading[str]:
    if quote := (yield from scanner.accept(*_QUOTES)):
        return (yield from _read_string(scanner, quote))
    key = yield from scanner.read_run(_WORD_RUN)
    require(key)
    return key


def _read_value(scanner: Scanner, depth: int) -> Reading[Any]:
    opening = yield from scanner.accept_word(*_QUOTES, "{", *_CLOSING)
    if not opening:
        return load_word((yield from scanner.read_run(_WORD_RUN)))
    if opening in _QUOTES:
        return (yield from _read_string(scanner, opening))

    require(depth < MAX_DEPTH)
    if opening == "{":
        return (yield from read_members(scanner, ":", "}", depth + 1))
    return (yield from _read_items(scanner, _CLOSING[opening], depth + 1))


def _read_string(scanner: Scanner, quote: str) -> Reading[str]:
    """The rest of a string, which may hold raw line breaks. Gemma's have no escapes."""
    if quote == GEMMA_QUOTE:
        return (yield from scanner.read_through(quote))

    pieces = [(yield from scanner.read_run(_PLAIN_RUN))]
    while not (yield from scanner.accept(quote)):
        character = yield from scanner.read_character()
        require(character)
        pieces.append(character)
        if character == "\\":
            pieces.append((yield from scanner.read_character()))
        pieces.append((yield from scanner.read_run(_PLAIN_RUN)))
    return _unescape("".join(pieces))


def _unescape(text: str) -> str:
    """As in Python, an unknown escape keeps its backslash. As in JSON, surrogates pair up."""
    plain = _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16")
