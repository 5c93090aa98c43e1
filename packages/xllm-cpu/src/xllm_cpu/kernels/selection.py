"""Top-k and top-p selection in a long row, without sorting it.

Rows are float32, padded to a whole vector with minus infinity.
"""

import math
from typing import NamedTuple

import numpy as np

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.vectors import (
    any_at_least,
    load,
    max_of,
    maximum,
    splat,
    store,
    sum_of,
    where_at_least,
)
from xllm_cpu.machine import WIDTH

LOWEST = float(np.finfo(np.float32).min)

_BUCKETS = 1024
_SIGN_BIT = 0x80000000


class Candidates(NamedTuple):
    """Room for some of a row's values, and the index that each had."""

    values: Pointer
    indices: Pointer


@function
def largest(values: Pointer, count: int) -> float:
    peaks = splat(-math.inf)
    for i in range(0, count, WIDTH):
        peaks = maximum(load(values + i), peaks)
    return float(max_of(peaks))


@function
def keep_at_least(values: Pointer, count: int, bound: float, kept: Candidates) -> int:
    """Copy the values that reach `bound` to `kept`, and count them."""
    found = 0
    for start in range(0, count, WIDTH):
        if any_at_least(load(values + start), bound):
            for i in range(start, start + WIDTH):
                kept.values[found] = values[i]
                kept.indices[found] = i
                found += values[i] >= bound  # no branch: the next value overwrites a miss
    store(kept.values + found, -math.inf)
    return found


@function
def threshold(
    values: Pointer, weights: Pointer, weighted: np.bool_, count: int, target: float
) -> float:
    """The highest bound that values of total weight `target` reach. Unweighted, each weighs 1.

    This is a radix select: the bound is built bit by bit, on integers ordered as the floats are.
    """
    bound = LOWEST
    bound_bits = 0
    for bit in range(31, -1, -1):
        trial_bits = bound_bits | (1 << bit)
        is_positive = trial_bits & _SIGN_BIT
        trial = np.uint32(trial_bits ^ _SIGN_BIT if is_positive else ~trial_bits).view(np.float32)

        total = splat(0.0)
        for i in range(0, count, WIDTH):
            weight = load(weights + i) if weighted else splat(1.0)
            total = total + where_at_least(load(values + i), trial, weight, 0.0)
        if sum_of(total) >= target:
            bound = max(float(trial), LOWEST)
            bound_bits = trial_bits
    return bound


@function
def kth_largest(values: Pointer, count: int, k: int, scratch: Candidates) -> float:
    """The maxima of disjoint buckets give a bound that few reach, and the search runs on those."""
    unweighted = np.bool_(False)
    bound = LOWEST
    if k <= _BUCKETS // 2 and count > 2 * _BUCKETS:
        maxima = scratch.values
        for i in range(0, _BUCKETS, WIDTH):
            store(maxima + i, load(values + i))
        for i in range(_BUCKETS, count, WIDTH):
            bucket = maxima + i % _BUCKETS
            store(bucket, maximum(load(values + i), load(bucket)))
        bound = threshold(maxima, maxima, unweighted, _BUCKETS, float(k))

    found = keep_at_least(values, count, bound, scratch)
    return threshold(scratch.values, scratch.values, unweighted, found, float(k))


@function
def sorted_top(values: Pointer, count: int, k: int, kept: Candidates) -> int:
    """Leave the `k` largest values in order at the start of `kept`, or as many as there are."""
    found = keep_at_least(values, count, kth_largest(values, count, k, kept), kept)
    for i in range(1, found):  # an insertion sort
        value = kept.values[i]
        index = kept.indices[i]
        slot = min(i, k)
        while slot and kept.values[slot - 1] < value:
            kept.values[slot] = kept.values[slot - 1]
            kept.indices[slot] = kept.indices[slot - 1]
            slot -= 1
        kept.values[slot] = value
        kept.indices[slot] = index
    return min(found, k)
