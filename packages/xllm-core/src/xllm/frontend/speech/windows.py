"""Cuts a recording at quiet points into windows, each of which Whisper reads at once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from xllm.checkpoint.speech import SAMPLES_PER_ROW
from xllm.frontend.speech.audio import Samples

_SEARCHED_SHARE = 1 / 3  # of a window, at its end
_PAUSE_ROWS = 15  # 0.3 s: longer than the silence inside a word, before a plosive
_NEARLY_AS_QUIET = 2.0
_SILENT_POWER = 1e-7  # 70 dB below full scale
_SYLLABLE_ROWS = 5


class Window(NamedTuple):
    """Consecutive samples of a recording."""

    start: int
    """The index of the first."""
    samples: Samples

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    @property
    def is_silent(self) -> bool:
        return bool(_power(self.samples, _SYLLABLE_ROWS).max(initial=0) < _SILENT_POWER)

    def split(self, count: int) -> tuple["Window", "Window"]:
        """The first so many samples, and the rest."""
        rest = Window(self.start + count, self.samples[count:])
        return Window(self.start, self.samples[:count]), rest

    def halves(self) -> tuple["Window", "Window"]:
        third = len(self.samples) // 3
        return self.split(_quiet_point(self.samples, third, 2 * third))


def cut_into_windows(parts: Iterable[Samples], most: int) -> Iterator[Window]:
    """Windows of at most so many samples, with no gap and no overlap. The last may be empty."""
    rest = Window(0, np.zeros(0, np.float32))
    for part in parts:
        rest = Window(rest.start, np.concatenate([rest.samples, part]))
        while len(rest.samples) > most:
            earliest = int(most * (1 - _SEARCHED_SHARE))
            window, rest = rest.split(_quiet_point(rest.samples, earliest, most))
            yield window
    yield rest


def _quiet_point(samples: Samples, first: int, last: int) -> int:
    """The middle of the quietest pause between two indices. Of pauses that are alike, the last."""
    first -= first % SAMPLES_PER_ROW
    power = _power(samples[first:last], _PAUSE_ROWS)
    latest = np.flatnonzero(power <= _NEARLY_AS_QUIET * power.min() + _SILENT_POWER)[-1]

    earliest = max(latest - _PAUSE_ROWS, 0)
    row = earliest + power[earliest : latest + 1].argmin()
    return first + int(row + _PAUSE_ROWS // 2) * SAMPLES_PER_ROW


def _power(samples: Samples, rows: int) -> NDArray[np.float64]:
    """The mean power from the start of each row on, over so many. A constant offset has none."""
    count = len(samples) // SAMPLES_PER_ROW
    if count < rows:
        return np.zeros(0)
    of_rows = samples[: count * SAMPLES_PER_ROW].reshape(count, -1).var(axis=1)
    return np.asarray(sliding_window_view(of_rows, rows).mean(axis=1, dtype=np.float64))
