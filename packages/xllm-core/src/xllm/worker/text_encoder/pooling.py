"""The modes of pooling. Each sees one text at a time, so no other text can change a bit."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]


def _weighted_mean(rows: Rows, first: int) -> Rows:
    weights = np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)
    mean: Rows = (rows * weights[:, None]).sum(0) / weights.sum()
    return mean


_MODES: dict[str, Callable[[Rows, int], Rows]] = {
    "cls": lambda rows, first: rows[0],
    "lasttoken": lambda rows, first: rows[-1],
    "max": lambda rows, first: rows.max(0),
    "mean": lambda rows, first: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
}


def pool(hidden: Rows, first: int, modes: Sequence[str]) -> Rows:
    """One vector from a text's hidden states, of which those before `first` do not count."""
    return np.concatenate([_MODES[mode](hidden[first:], first) for mode in modes])
