"""Find the best entries of a long row without sorting it.

Rows are float32, filled up to a whole vector with minus infinity.
"""

import math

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

GROUPS = 1024
LOWEST = float(np.finfo(np.float32).min)


@function
def largest(values: Pointer, count: int) -> float:
    peaks = splat(-math.inf)
    for i in range(0, count, WIDTH):
        peaks = maximum(load(values + i), peaks)
    return float(max_of(peaks))


@function
def gather(values: Pointer, count: int, bound: float, kept: Pointer, indices: Pointer) -> int:
    """Copy the values that reach `bound`, with their indices, and count them."""
    found = 0
    for start in range(0, count, WIDTH):
        if any_at_least(load(values + start), bound):
            for i in range(start, start + WIDTH):
                kept[found], indices[found] = values[i], i
                found += values[i] >= bound
    store(kept + found, -math.inf)
    return found


@function
def cut(values: Pointer, weights: Pointer, weighted: np.bool_, count: int, target: float) -> float:
    """The highest bound that values of total weight `target` reach. Unless `weighted`, each weighs 1.

    It is built bit by bit, on integers that are ordered as the floats are.
    """
    bound, bits = LOWEST, 0
    for bit in range(31, -1, -1):
        trial = bits | 1 << bit
        level = np.uint32(trial ^ 0x80000000 if trial >> 31 else ~trial).view(np.float32)
        total = splat(0.0)
        for i in range(0, count, WIDTH):
            total = total + where_at_least(
                load(values + i), level, load(weights + i) if weighted else splat(1.0), 0.0
            )
        if sum_of(total) >= target:
            bound, bits = max(float(level), LOWEST), trial
    return bound


@function
def kth_largest(values: Pointer, count: int, k: int, kept: Pointer, indices: Pointer) -> float:
    """`kept` and `indices` are scratch.

    The maxima of disjoint groups give a bound that few values reach, and the search runs on those.
    """
    bound = LOWEST
    if k <= GROUPS // 2 and count > 2 * GROUPS:
        for i in range(0, GROUPS, WIDTH):
            store(kept + i, load(values + i))
        for i in range(GROUPS, count, WIDTH):
            store(kept + i % GROUPS, maximum(load(values + i), load(kept + i % GROUPS)))
        bound = cut(kept, kept, np.bool_(False), GROUPS, float(k))
    return cut(kept, kept, np.bool_(False), gather(values, count, bound, kept, indices), float(k))
