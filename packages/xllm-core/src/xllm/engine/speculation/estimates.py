"""Running estimates of what steps cost and how often guesses stand."""

import math

import numpy as np
from numpy.typing import NDArray

_EXACT_SIZES = 72
_PULL = 0.15
_STALE = 30  # samples, after which the next of a size replaces its estimate
_DOUBT, _MOST_DOUBT = (
    0.008,
    0.4,
)  # by how much all estimates together shrink with each sample, and one at most
_MEMORY = 0.97  # of acceptance, from one run of guesses to the next
_PRIOR_TRIALS = 3


class Curve:
    """A cost by size, from noisy samples. Each also moves the whole curve, since load and context move all sizes."""

    def __init__(self) -> None:
        self._points: dict[int, tuple[float, int]] = {}
        """A cost, and the number of its latest sample."""
        self._level, self._samples = 1.0, 0

    def knows(self, size: int) -> bool:
        return _nearest(size) in self._points

    @property
    def least_per_unit(self) -> float:
        return min(cost / size for size, (cost, _) in self._points.items()) * self._level

    def note(self, size: int, cost: float) -> None:
        point, self._samples = _nearest(size), self._samples + 1
        cost *= point / size / self._level
        known, when = self._points.get(point, (cost, 0))
        if self._samples - when < _STALE and cost > 0.67 * known:
            pull = min(cost / known, 1.5) ** _PULL  # a stall says little
            cost, self._level = known * pull, self._level * pull
        self._points[point] = cost, self._samples

    def __call__(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Where it has no sample it hopes for the best, which gets those sizes tried.

        That is no less than a smaller size costs, and no less for each unit than a larger one does. Old
        estimates grow hopeful too, or one taken at a bad moment would keep its size from ever being tried again.
        """
        points, costs, sampled = np.array(
            [(size, *point) for size, point in sorted(self._points.items())]
        ).T
        costs = costs * (
            1 - np.minimum((self._samples - sampled) * _DOUBT / max(len(points), 8), _MOST_DOUBT)
        )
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
        self._hits, self._trials = (
            self._hits * _MEMORY + hits,
            self._trials * _MEMORY + hits + missed,
        )

    @property
    def chance(self) -> float:
        return (self._hits + self._prior * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)
