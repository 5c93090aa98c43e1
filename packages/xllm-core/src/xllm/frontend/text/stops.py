"""Find stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopMatcher:
    """A filter that passes text up to the first stop string.

    It holds back what may be the start of one. A position that has been ruled out as a start is
    never looked at again.
    """

    def __init__(self, stops: Iterable[str], *, keep_match: bool = False) -> None:
        self.matched: str | None = None
        self._keep_match = keep_match
        self._held = ""
        self._starts = dict.fromkeys(stops, 0)
        """For each stop string, the first index in the held text at which it may start."""
        self._initials = {stop[0] for stop in self._starts}

    def push(self, piece: str, *, active: bool = True) -> str:
        """The text that can go out. Of several matches, the one that ends first counts.

        A match that ends in a piece pushed with `active` false does not count.
        """
        if not self._held and self._initials.isdisjoint(piece):
            return piece

        text = self._held + piece
        if active and (matches := self._matches(text)):
            end, start, self.matched = min(matches)
            self._held = ""
            return text[:end] if self._keep_match else text[:start]

        starts = {stop: partial_start(text, stop, start) for stop, start in self._starts.items()}
        safe = min(starts.values())
        self._starts = {stop: start - safe for stop, start in starts.items()}
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text that is held back. No later match begins in it."""
        held = self._held
        self._held = ""
        self._starts = dict.fromkeys(self._starts, 0)
        return held

    def _matches(self, text: str) -> list[tuple[int, int, str]]:
        """The end, the start and the string of each stop string's first match."""
        found = {stop: text.find(stop, start) for stop, start in self._starts.items()}
        return [(start + len(stop), start, stop) for stop, start in found.items() if start >= 0]


def partial_start(text: str, marker: str, earliest: int = 0) -> int:
    """Where an unfinished `marker` starts at the end of `text`, or else the text's length."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, earliest))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
