"""A position in the JSON that is being written, which knows what the open sets already hold.

Values are compared by digest, so that 1.0 is 1 and the order of keys does not matter.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import LLMatcher

from xllm.frontend.text.json_schema.rules import SET_BYTE

QUOTE, BACKSLASH, COLON, SPACE = b'"\\: '
ARRAY, OBJECT = b"[{"
CLOSERS = b"]}"
IDLE_DIGITS = b"-.0"
"""These may lengthen a number without changing it."""
_MAX_IDLE_DIGITS = 12
_LAST_UTF8_BYTE = 0xF4
_EXPONENT = re.compile(rb"[0-9][eE]")

BETWEEN, STRING, ESCAPE, WORD = range(4)
"""Where a cursor is. A word is a number, `true`, `false` or `null`."""


class Container(NamedTuple):
    """An open array or object, at or inside a set."""

    outer: "Container | None"
    opener: int
    item_start: int
    """The length of the output when the current item began."""
    spent: frozenset[int] | None
    """In a set, the positions in an item (or a key) from which only duplicates can follow."""
    digest: int = 0
    """Of the finished items, in their order."""
    members: tuple[tuple[int, int], ...] = ()
    key: int | None = None
    value: int | None = None
    """A finished value or key whose separator has not come yet."""
    exhausted: bool = False


class Cursor(NamedTuple):
    """The state after one byte. Outside sets it only records the bytes."""

    previous: "Cursor | None" = None
    byte: int = 0
    length: int = 0
    container: Container | None = None
    mode: int = BETWEEN
    digest: int = 0
    """Of the unfinished string or word."""
    text: bytes | None = b""
    """The same as bytes, or `None` for a string that no stem starts with."""
    stems: tuple[bytes, ...] = ()
    """Sorted strings and starts of lexemes. An item with any other lexeme is new."""

    def stems_from(self, text: bytes) -> Iterator[bytes]:
        for index in range(bisect_left(self.stems, text), len(self.stems)):
            if not self.stems[index].startswith(text):
                return
            yield self.stems[index]

    def positions(self) -> Iterator[tuple[Container, int]]:
        """Each open set, innermost first, and a digest of its current item up to here."""
        container = self.container
        if container is None:
            return
        position = hash((self.mode, self.digest, self.byte))
        if container.value is not None:
            position = container.value

        while container:
            if container.spent is not None and container.key is None:
                yield container, position
            position = hash((position, container.opener, container.digest, container.key or 0))
            container = container.outer

    def position_in(self, within: Container) -> int | None:
        return next((at for found, at in self.positions() if found.outer is within.outer), None)

    def is_stuck(self, within: Container | None = None) -> bool:
        """`within` stands in for the set at its depth, and the sets around it are not asked."""
        for container, position in self.positions():
            if within and container.outer is within.outer:
                return position in (within.spent or ())
            if position in (container.spent or ()):
                return True
        return False

    def is_idle(self) -> bool:
        """Whether a number may be another spelling of an earlier one, with no digit left to add."""
        if self.mode != WORD or not self.text:
            return False
        in_fraction = b"." in self.text and self.byte in IDLE_DIGITS
        return in_fraction or self.in_exponent() or self.text in (b"-", b"-0")

    def in_exponent(self) -> bool:
        return self.mode == WORD and _EXPONENT.search(self.text or b"") is not None

    def lexeme(self) -> bytes:
        """The unfinished string or word."""
        cursor: Cursor | None = self
        backwards = bytearray()
        while cursor and cursor.mode != BETWEEN:
            backwards.append(cursor.byte)
            cursor = cursor.previous
        return bytes(backwards[::-1])

    def with_stem(self, stem: bytes) -> "Cursor":
        index = bisect_left(self.stems, stem)
        if not stem or self.stems[index : index + 1] == (stem,):
            return self
        return self._replace(stems=(*self.stems[:index], stem, *self.stems[index:]))

    def settled(self) -> "Cursor":
        """With the number or literal that is being written taken as finished."""
        if self.mode != WORD or self.container is None or self.text is None:
            return self
        return self._replace(container=self.container._replace(value=_word_digest(self.text)))


class Follower:
    """Moves cursors. It asks the grammar, matched byte by byte, where sets are and what is left."""

    def __init__(self, matcher: LLMatcher, at: Cursor) -> None:
        self._matcher = matcher
        self._at = at

    def copy(self) -> "Follower":
        return Follower(self._matcher.deep_copy(), self._at)

    def error(self) -> str:
        return self._matcher.get_error()

    def after(self, cursor: Cursor, data: bytes) -> Cursor | None:
        """Where these bytes lead, or `None` if from there only a duplicate could follow."""
        for byte in data:
            moved = self._step(cursor, byte)
            if moved is None:
                return None
            cursor = moved
        if cursor.is_idle() and not any(self.ways_on(cursor)):
            return None
        return cursor

    def ways_on(self, cursor: Cursor) -> Iterator[int]:
        """The bytes after which a new item can still be finished."""
        return (byte for byte in self._allowed(cursor) if self._is_open(cursor, byte))

    def _is_open(
        self, cursor: Cursor, byte: int, within: Container | None = None, idle: int = 0
    ) -> bool:
        ends_item = cursor.mode != STRING and _is_separator(byte)
        if ends_item and within and cursor.container and cursor.container.outer is within.outer:
            return not cursor.settled().is_stuck(within)

        moved = self._step(cursor, byte, within)
        if moved is None:
            return False
        if not moved.is_idle():
            return True
        return idle < _MAX_IDLE_DIGITS and any(
            self._is_open(moved, following, within, idle + 1) for following in self._allowed(moved)
        )

    def _step(self, cursor: Cursor, byte: int, within: Container | None = None) -> Cursor | None:
        if cursor.container is None:
            moved = Cursor(cursor, byte, cursor.length + 1)
            return self._open(moved) if byte in (ARRAY, OBJECT) else moved

        result: Cursor | None
        if cursor.mode in (STRING, ESCAPE):
            result = _in_string(cursor, byte)
        elif _is_separator(byte):
            result = None if cursor.settled().is_stuck(within) else self._separate(cursor, byte)
        elif byte in (ARRAY, OBJECT):
            result = self._open(_advanced(cursor, byte, cursor.container))
        elif byte == SPACE:
            result = _advanced(cursor, byte, cursor.container)
        else:
            text = (cursor.text or b"") + bytes([byte])
            mode = STRING if byte == QUOTE else WORD
            result = _advanced(cursor, byte, cursor.container, mode, hash(text), text)
        return None if result is None or result.is_stuck(within) else result

    def _open(self, cursor: Cursor) -> Cursor:
        self._seek(cursor)
        accepts = self._matcher.validate_tokens
        is_set = accepts([SET_BYTE]) and not accepts([SET_BYTE + 1])  # free text takes both
        if not is_set and cursor.container is None:
            return cursor
        spent = frozenset[int]() if is_set else None
        return cursor._replace(
            container=Container(cursor.container, cursor.byte, cursor.length, spent)
        )

    def _separate(self, cursor: Cursor, byte: int) -> Cursor | None:
        container = cursor.settled().container
        assert container
        if byte in CLOSERS:
            return _close(cursor, byte, container)

        stem = b""
        if container.spent is not None and container.key is None:
            container, stem = self._spend(cursor, container)
        if byte == COLON:
            container = container._replace(key=container.value, value=None)
        elif container.exhausted:
            return None
        else:
            container = _with_item(container)._replace(item_start=cursor.length + len(b", "))
        return _advanced(cursor, byte, container).with_stem(stem)

    def _spend(self, end: Cursor, container: Container) -> tuple[Container, bytes]:
        """Rule out a finished item, and walk back over it for as long as nothing else is left."""
        assert container.spent is not None
        assert container.value is not None
        container = container._replace(spent=container.spent | {container.value})

        cursor = earliest = end
        while not any(self._is_open(cursor, byte, container) for byte in self._allowed(cursor)):
            position = cursor.position_in(container)
            if cursor.length <= container.item_start or position is None:
                return container._replace(exhausted=True), b""
            container = container._replace(spent=(container.spent or frozenset()) | {position})
            assert cursor.previous
            earliest = cursor
            cursor = cursor.previous
        return container, b"" if cursor is end else earliest.lexeme()

    def _allowed(self, cursor: Cursor) -> list[int]:
        self._seek(cursor)
        allowed = self._matcher.compute_logit_bias()
        return [byte for byte in range(SPACE, _LAST_UTF8_BYTE + 1) if allowed[byte]]

    def _seek(self, target: Cursor) -> None:
        here: Cursor | None = self._at
        there: Cursor | None = target
        undone = 0
        backwards = []
        while here and there and here is not there:
            if here.length >= there.length:
                undone += 1
                here = here.previous
            else:
                backwards.append(there.byte)
                there = there.previous

        if undone:
            self._matcher.rollback(undone)
        self._matcher.consume_tokens(backwards[::-1])
        self._at = target


def _word_digest(word: bytes) -> int:
    try:
        number = json.loads(word)
    except ValueError:
        return hash(word)
    whole = isinstance(number, float) and number.is_integer()
    return hash(repr(int(number) if whole else number))


def _is_separator(byte: int) -> bool:
    return byte in b",:]}"


def _advanced(
    cursor: Cursor,
    byte: int,
    container: Container | None,
    mode: int = BETWEEN,
    digest: int = 0,
    text: bytes | None = b"",
) -> Cursor:
    stems = cursor.stems if container else ()
    return Cursor(cursor, byte, cursor.length + 1, container, mode, digest, text, stems)


def _in_string(cursor: Cursor, byte: int) -> Cursor:
    assert cursor.container
    if cursor.mode == STRING and byte == QUOTE:
        closed = _advanced(cursor, byte, cursor.container._replace(value=cursor.digest))
        return closed.with_stem(cursor.lexeme() + b'"')

    mode = ESCAPE if cursor.mode == STRING and byte == BACKSLASH else STRING
    text = cursor.text and cursor.text + bytes([byte])
    if text and not any(cursor.stems_from(text)):
        text = None
    return _advanced(cursor, byte, cursor.container, mode, hash((cursor.digest, byte)), text)


def _with_item(container: Container) -> Container:
    if container.value is None:
        return container
    members = container.members
    if container.key is not None:
        members += ((container.key, container.value),)
    digest = hash((container.digest, container.key or 0, container.value))
    return container._replace(digest=digest, members=members, key=None, value=None)


def _close(cursor: Cursor, byte: int, container: Container) -> Cursor:
    container = _with_item(container)
    content = frozenset(dict(container.members).items()) or container.digest
    outer = container.outer and container.outer._replace(value=hash((byte, content)))
    return _advanced(cursor, byte, outer)
