"""Harmony, gpt-oss's format: a reply is a series of messages, each on a channel."""

import re
from collections.abc import Callable

from xllm.frontend.text.scanner import Reading, Scanner, Trimmer

CHANNEL = "<|channel|>"
MESSAGE = "<|message|>"
CALL_OPENER = f"{CHANNEL}commentary to="
ENDINGS = ("<|end|>", "<|call|>", "<|return|>")
START = "<|start|>"
TOKENS = (START, CHANNEL, "<|constrain|>", MESSAGE, *ENDINGS)

_RECIPIENT = re.compile(r"\bto=([\w.-]+)")
_IS_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")


class HarmonyParser:
    """A streaming parser that splits the `analysis` channel from the others.

    A message with a recipient is a tool call, on whatever channel. It goes into the answer under a
    header of one fixed form, for the tool parser.
    """

    def __init__(self, *, already_open: bool, midway: bool = False) -> None:
        self.thinking = already_open
        self._scanner = Scanner()
        self._reasoning = _Channel(midway=midway)
        self._answer = _Channel()
        self._parsing = self._parse()

    def push(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """The next reasoning, and the next text of the answer."""
        self._scanner.feed(piece, last=last)
        next(self._parsing, None)
        self._scanner.release()
        return self._reasoning.take(), self._answer.take()

    def _parse(self) -> Reading[None]:
        scanner = self._scanner
        if self.thinking:
            yield from self._read_content(self._reasoning.add_trimmed)
        elif not (yield from scanner.peek(CHANNEL, " to=functions.")):
            # The prompt has begun the answer, or a grammar has left no room for a header.
            yield from self._read_content(self._answer.add)

        while not scanner.finished:
            header = yield from scanner.read_until(MESSAGE)
            if (yield from scanner.accept(MESSAGE)):
                yield from self._read_content(self._begin_message(header))

    def _begin_message(self, header: str) -> Callable[[str], None]:
        """Returns what takes the message's text."""
        if recipient := _RECIPIENT.search(header):
            self._answer.add(f"{CALL_OPENER}{recipient[1]}{MESSAGE}")
            return self._answer.add

        self.thinking = bool(_IS_ANALYSIS.search(header))
        if self.thinking:
            self._reasoning.begin_message()
            return self._reasoning.add_trimmed
        self._answer.begin_message()
        return self._answer.add

    def _read_content(self, add: Callable[[str], None]) -> Reading[None]:
        scanner = self._scanner
        stops = (*ENDINGS, START)
        add(scanner.read_available(*stops))
        while not (scanner.finished or scanner.is_at(*stops)):
            yield
            add(scanner.read_available(*stops))
        self.thinking = False


class _Channel:
    """The text of several messages, with a line break between them."""

    def __init__(self, *, midway: bool = False) -> None:
        self._has_text = midway
        self._trimmer = Trimmer()
        self._pieces: list[str] = []

    def begin_message(self) -> None:
        self._trimmer.flush()
        if self._has_text:
            self._pieces.append("\n")

    def add(self, text: str) -> None:
        self._pieces.append(text)
        self._has_text |= bool(text)

    def add_trimmed(self, text: str) -> None:
        """Drops the space at the very start, and at the end of each message."""
        self.add(self._trimmer.push(text if self._has_text else text.lstrip()))

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces.clear()
        return text
