"""Find stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopMatcher:
    def __init__(self, stops: Iterable[str], *, keep_match: bool = False) -> None:
        self._stops, self._keep_match, self._held = tuple(stops), keep_match, ""
        self.matched: str | None = None

    def push(self, piece: str, *, active: bool = True) -> str:
        """The text that can go out: up to the match that ends first, or to what may be the start of one.

        A match that ends in a piece pushed with `active` false does not count.
        """
        if not self._stops:
            return piece
        text, old = self._held + piece, len(self._held)
        starts = (
            (text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops if active
        )
        if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._keep_match else start]
        safe = min(open_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def open_start(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
