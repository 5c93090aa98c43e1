"""Read text that arrives in pieces as if it were all there.

A parser is a generator that reads with `yield from`. When a read needs text that has not arrived,
the generator pauses, and its owner resumes it after the next piece. So the result cannot depend on
how the text was cut, and the work grows in step with its length.
"""

import re
from collections.abc import Generator
from typing import TypeAlias, TypeVar

from xllm.frontend.text.stops import partial_start

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
"""A read that pauses while it waits for text, and then returns a `T`."""

_SPACE = re.compile(r"\s*")


def require(condition: object) -> None:
    """How a parser gives up."""
    if not condition:
        raise ValueError("not a tool call")


class Scanner:
    """A cursor over a growing text. It keeps what it has read until `release` is called."""

    def __init__(self) -> None:
        self.closed = False
        """Whether all of the text has arrived. From then on no read pauses."""
        self._text = ""
        self._position = 0
        self._kept: list[str] = []

    @property
    def finished(self) -> bool:
        return self.closed and self._position == len(self._text)

    def feed(self, piece: str, *, last: bool) -> None:
        self._text = self._text[self._position :] + piece
        self._position = 0
        self.closed = last

    def release(self) -> str:
        """All that has been read since the last release."""
        text = "".join(self._kept)
        self._kept.clear()
        return text

    def rewind(self) -> None:
        """Go back to the last release."""
        self._text = self.release() + self._text[self._position :]
        self._position = 0

    def peek(self, *literals: str) -> Reading[str]:
        """The first of these strings that comes next, or an empty one. Reads nothing."""
        for literal in literals:
            while self._may_become(literal):
                yield
            if self._text.startswith(literal, self._position):
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """As `peek`, but reads what it finds."""
        literal = yield from self.peek(*literals)
        return self._read_to(self._position + len(literal))

    def accept_word(self, *literals: str) -> Reading[str]:
        """As `accept`, after reading any whitespace."""
        yield from self.skip_space()
        return (yield from self.accept(*literals))

    def expect(self, literal: str) -> Reading[None]:
        """As `accept_word`, for what must come."""
        require((yield from self.accept_word(literal)))

    def skip_space(self) -> Reading[None]:
        yield from self.read_run(_SPACE)

    def read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest match of a pattern of the form `[...]*`."""
        pieces = []
        while True:
            match = characters.match(self._text, self._position)
            assert match
            pieces.append(self._read_to(match.end()))
            if self.closed or self._position < len(self._text):
                return "".join(pieces)
            yield

    def read_character(self) -> Reading[str]:
        """The next character, or an empty string at the end."""
        while self._position == len(self._text) and not self.closed:
            yield
        return self._read_to(min(self._position + 1, len(self._text)))

    def read_until(self, marker: str) -> Reading[str]:
        """The text before the marker, or all that is left if the marker never comes."""
        pieces = [self.read_available(marker)]
        while not (self.closed or self.is_at(marker)):
            yield
            pieces.append(self.read_available(marker))
        return "".join(pieces)

    def read_through(self, marker: str) -> Reading[str]:
        """The text before a marker that must come. Reads the marker too."""
        text = yield from self.read_until(marker)
        yield from self.expect(marker)
        return text

    def read_available(self, *markers: str) -> str:
        """The text so far that is surely before any of these markers. Does not wait for more."""
        end = len(self._text)
        for marker in markers:
            start = self._text.find(marker, self._position)
            if start >= 0:
                end = min(end, start)
            elif not self.closed:
                end = min(end, partial_start(self._text, marker, self._position))
        return self._read_to(end)

    def is_at(self, *markers: str) -> bool:
        """Whether one of these markers has arrived whole, and comes next."""
        return self._text.startswith(markers, self._position)

    def _may_become(self, literal: str) -> bool:
        """Whether the unread text is an unfinished `literal`."""
        if self.closed or len(self._text) - self._position >= len(literal):
            return False
        return literal.startswith(self._text[self._position :])

    def _read_to(self, end: int) -> str:
        text = self._text[self._position : end]
        self._position = end
        self._kept.append(text)
        return text


class Trimmer:
    """A filter that holds whitespace back until other text follows it."""

    def __init__(self) -> None:
        self.started = False
        """Whether any text has gone out."""
        self._held: list[str] = []

    def push(self, piece: str) -> str:
        visible = piece.rstrip()
        if not visible:
            self._held.append(piece)
            return ""

        text = self.flush() + visible
        self._held.append(piece[len(visible) :])
        self.started = True
        return text

    def flush(self) -> str:
        """The whitespace that is held back."""
        held = "".join(self._held)
        self._held.clear()
        return held
