"""Running estimates of what steps cost and how often draft tokens are accepted."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_EXACT_SIZES = 72  # larger ones share a point with their neighbours
_POINTS_PER_DOUBLING = 8

_PULL = 0.15  # of one sample on an estimate, as an exponent
_MOST_RATIO = 1.5  # a sample that is further above its estimate is a stall, and says little
_LEAST_RATIO = 0.67  # one that is further below replaces it
_STALE_SAMPLES = 30  # and so does any, once the estimate is so old

_DOUBT = 0.008  # by how much all estimates together shrink with each sample
_MOST_DOUBT = 0.4  # and one of them at most
_LEAST_SHARING_DOUBT = 8

_MEMORY = 0.97  # of the acceptance rate, from one draft to the next
_PRIOR_TRIALS = 3


class _Point(NamedTuple):
    cost: float
    sample: int
    """The number of its latest sample."""


class Curve:
    """A cost by size, from noisy samples.

    Each sample also moves the whole curve, since load and context length move all sizes.
    """

    def __init__(self) -> None:
        self._points: dict[int, _Point] = {}
        self._level = 1.0
        self._samples = 0

    def knows(self, size: int) -> bool:
        return _nearest_point(size) in self._points

    @property
    def least_per_unit(self) -> float:
        return min(point.cost / size for size, point in self._points.items()) * self._level

    def note(self, size: int, cost: float) -> None:
        self._samples += 1
        nearest = _nearest_point(size)
        cost *= nearest / size / self._level

        known = self._points.get(nearest, _Point(cost, 0))
        is_fresh = self._samples - known.sample < _STALE_SAMPLES
        if is_fresh and cost > _LEAST_RATIO * known.cost:
            pull = min(cost / known.cost, _MOST_RATIO) ** _PULL
            cost = known.cost * pull
            self._level *= pull
        self._points[nearest] = _Point(cost, self._samples)

    def __call__(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Optimistic estimates, so that sizes which have no sample get tried.

        Such a size costs no less than a smaller one, and no less for each unit than a larger one.
        Old estimates shrink too, or one from a bad moment would rule its size out for good.
        """
        table = [(size, *point) for size, point in sorted(self._points.items())]
        points, costs, sampled = np.array(table).T

        ages = self._samples - sampled
        doubt = ages * _DOUBT / max(len(points), _LEAST_SHARING_DOUBT)
        costs = costs * (1 - np.minimum(doubt, _MOST_DOUBT))

        of_smaller = np.append(0, costs)[np.searchsorted(points, sizes, "right")]
        per_unit_of_larger = np.append(costs / points, 0)[np.searchsorted(points, sizes)]
        least: NDArray[np.float64] = np.maximum(of_smaller, per_unit_of_larger * sizes)
        return least * self._level


def _nearest_point(size: int) -> int:
    if size <= _EXACT_SIZES:
        return size
    exponent = round(_POINTS_PER_DOUBLING * math.log2(size)) / _POINTS_PER_DOUBLING
    return round(math.pow(2, exponent))


class Acceptance:
    """The chance that a draft token is accepted if those before it were. Recent ones count most."""

    def __init__(
        self, prior: float, prior_trials: int = _PRIOR_TRIALS, memory: float = _MEMORY
    ) -> None:
        self._prior = prior
        self._prior_trials = prior_trials
        self._memory = memory
        self._accepted = 0.0
        self._trials = 0.0

    def note(self, accepted: int, *, rejected: bool) -> None:
        self._accepted = self._accepted * self._memory + accepted
        self._trials = self._trials * self._memory + accepted + rejected

    @property
    def chance(self) -> float:
        accepted = self._accepted + self._prior * self._prior_trials
        return accepted / (self._trials + self._prior_trials)
