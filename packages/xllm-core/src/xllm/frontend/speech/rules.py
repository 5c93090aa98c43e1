"""Which tokens Whisper may write next in a transcript."""

import copy
from collections.abc import Iterable

from xllm.backend import ceil_div
from xllm.checkpoint.speech import SpeechTokens


class TranscriptRules:
    """The engine's `Constraint` for a window's transcript.

    With timestamps, that is segments of text, each between two times, which never go back.
    A set of tokens is an integer here, with a bit for each.
    """

    def __init__(self, tokens: SpeechTokens, *, with_timestamps: bool) -> None:
        self._with_timestamps = with_timestamps
        self._timestamps = tokens.timestamps
        self._mask_bytes = 4 * ceil_div(tokens.vocab_size, 32)
        self._end = 1 << tokens.end
        self._text_or_end = _span(range(tokens.end + 1)) & ~_bits(tokens.suppressed)
        self._later_mask = self._as_mask(self._text_or_end)

        self._is_in_segment = False
        self._latest_time = tokens.timestamps.start
        if with_timestamps:
            first = _span(tokens.timestamps[: tokens.latest_first_timestamp + 1])
        else:
            first = self._text_or_end & ~_bits(tokens.suppressed_at_start)
        self.mask = self._as_mask(first)

    def fork(self) -> "TranscriptRules":
        return copy.copy(self)

    def advance(self, token: int) -> None:
        last = self._timestamps.stop
        if not self._with_timestamps:
            self.mask = self._later_mask
        elif token not in self._timestamps:
            self.mask = self._as_mask(self._text_or_end | _span(range(self._latest_time + 1, last)))
        else:
            self._latest_time = token
            self._is_in_segment = not self._is_in_segment
            next_start = self._end | _span(range(token, last))
            self.mask = self._later_mask if self._is_in_segment else self._as_mask(next_start)

    def _as_mask(self, tokens: int) -> bytes:
        return tokens.to_bytes(self._mask_bytes, "little")


def _span(tokens: range) -> int:
    return ((1 << len(tokens)) - 1) << tokens.start


def _bits(tokens: Iterable[int]) -> int:
    return sum(1 << token for token in tokens if token >= 0)
