"""Running estimates of what steps cost and how often guesses stand."""

import math

import numpy as np
from numpy.typing import NDArray

_EXACT_SIZES = 72
_OWN_PULL, _COMMON_PULL = 0.15, 0.15
_MEMORY = 0.97  # of acceptance, from one run of guesses to the next
_PRIOR_TRIALS = 3


class Curve:
    """A cost by size, from noisy samples. Each also moves the whole curve, since load and context move all sizes."""

    def __init__(self) -> None:
        self._points: dict[int, float] = {}
        self._level = 1.0

    def knows(self, size: int) -> bool:
        return _nearest(size) in self._points

    @property
    def least_per_unit(self) -> float:
        return min(cost / size for size, cost in self._points.items()) * self._level

    def note(self, size: int, cost: float) -> None:
        point = _nearest(size)
        cost *= point / size / self._level
        ratio = min(max(cost / self._points.setdefault(point, cost), 0.25), 1.5)  # a stall says little
        self._points[point] *= ratio**_OWN_PULL if ratio > 0.67 else ratio
        self._level *= ratio**_COMMON_PULL if ratio > 0.67 else 1

    def __call__(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Where it has no sample it hopes for the best, which gets those sizes tried.

        That is no less than a smaller size costs, and no less for each unit than a larger one does.
        """
        points, costs = np.array(sorted(self._points.items())).T
        smaller = np.append(0, costs)[np.searchsorted(points, sizes, "right")]
        larger = np.append(costs / points, 0)[np.searchsorted(points, sizes)]
        least: NDArray[np.float64] = np.maximum(smaller, larger * sizes)
        return least * self._level


def _nearest(size: int) -> int:
    return size if size <= _EXACT_SIZES else round(2 ** (round(8 * math.log2(size)) / 8))


class Acceptance:
    """The chance that a guess stands if those before it did. Recent ones count most."""

    def __init__(self, prior: float) -> None:
        self._prior, self._hits, self._trials = prior, 0.0, 0.0

    def note(self, hits: int, *, missed: bool) -> None:
        self._hits, self._trials = self._hits * _MEMORY + hits, self._trials * _MEMORY + hits + missed

    @property
    def chance(self) -> float:
        return (self._hits + self._prior * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)
