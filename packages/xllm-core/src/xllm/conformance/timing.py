"""Repeated timing of one piece of work."""

import statistics
import time
from collections.abc import Callable

from attrs import frozen

_SAMPLES = 7


@frozen
class Timing:
    """Seconds for one call, over several samples."""

    median: float
    fastest: float
    slowest: float


def measure(work: Callable[[], object], calls: int = 1) -> Timing:
    """Time `work`, which makes so many calls, after one run to warm up."""
    work()
    samples = []
    for _ in range(_SAMPLES):
        started = time.perf_counter()
        work()
        samples.append((time.perf_counter() - started) / calls)
    return Timing(statistics.median(samples), min(samples), max(samples))
