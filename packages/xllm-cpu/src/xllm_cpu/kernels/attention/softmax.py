"""The softmax over one block of keys, and how blocks' results are merged. Scores are in base 2.

A result is a header and then a weighted sum of values. A block's result depends on no other block,
and they are merged in order of position, so it does not matter which thread computes which.
"""

import math

import numpy as np

from xllm_cpu.jit.compiler import function, inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.vectors import (
    exp,
    exp2,
    fma,
    load,
    max_of,
    maximum,
    power_of_two,
    rough_exp2,
    splat,
    store,
    store_part,
    sum_of,
)
from xllm_cpu.kernels.attention.cache import LEAST_SCALE
from xllm_cpu.machine import WIDTH

# The header of a result. It takes a whole vector.
_PEAK = 0  # a whole number that no score exceeds
_TOTAL = 1  # the sum of `2 ** (score - peak)`
SCALE = 2  # what the sum of values is to be multiplied by
HEADER = WIDTH

LOG2_E = math.log2(math.e)
LOWEST_PEAK = -(2.0**100)
_LARGEST_INT16 = 32_767
_LARGEST_SUM = 0.98 * 2**31  # with room for every term to round up


@inlined
def rounding_scale(peaks: Vector, sums: Vector, largest_integer: int) -> float:
    """The least scale under which a row fits 16 bits, and its products with the cache fit 32.

    `peaks` and `sums` are of the row's magnitudes. The result is NaN if any of those is.
    """
    by_peak = max_of(peaks) * (1.0 / _LARGEST_INT16)
    by_sum = sum_of(sums) * (largest_integer / _LARGEST_SUM)
    return float((by_peak if by_peak > by_sum else by_sum) + LEAST_SCALE)


@inlined
def rounding_scales(peaks: Vector, sums: Vector, largest_integer: int) -> Vector:
    """Likewise for the column in each lane, or 1 beside floats."""
    if not largest_integer:
        return splat(1.0)
    by_peak = peaks * (1.0 / _LARGEST_INT16)
    by_sum = sums * (largest_integer / _LARGEST_SUM)
    return maximum(by_peak, by_sum) + LEAST_SCALE


@function
def cap_scores(scores: Pointer, count: int, scale: float, cap: float) -> None:
    """`scores = cap * tanh(scores * scale / cap)`."""
    for i in range(0, count, WIDTH):
        exponential = exp(load(scores + i) * (2.0 * scale / cap))
        store(scores + i, cap - 2.0 * cap / (exponential + 1.0))


@inlined
def mask_scores(scores: Pointer, count: int, first: int, end: int) -> None:
    """Hide all but `scores[first:end]`."""
    for i in range(min(first, count)):
        scores[i] = -math.inf
    for i in range(max(end, 0), count):
        scores[i] = -math.inf


@inlined
def find_peak(result: Pointer, scores: Pointer, count: int, scale: float) -> None:
    peaks = splat(-math.inf)
    for i in range(0, count, WIDTH):
        peaks = maximum(load(scores + i), peaks)
    result[_PEAK] = _whole_peak(max_of(peaks) * scale)


@inlined
def _whole_peak(score: float) -> float:
    return float(np.ceil(score) if score > LOWEST_PEAK else LOWEST_PEAK)


@inlined
def exponentiate(
    result: Pointer,
    scores: Pointer,
    count: int,
    scale: float,
    value_scales: Pointer,
    largest_integer: int,
) -> None:
    """Turn scores into the weights of the values as they are stored."""
    minus_peak = -result[_PEAK]
    totals = splat(0.0)
    peaks = splat(0.0)
    sums = splat(0.0)

    for i in range(0, count, WIDTH):
        exponents = fma(load(scores + i), scale, minus_peak)
        weights = rough_exp2(exponents) if largest_integer else exp2(exponents)
        totals = totals + weights
        if largest_integer:
            weights = weights * load(value_scales + i)
            peaks = maximum(peaks, weights)
            sums = sums + weights
        store(scores + i, weights)

    result[_TOTAL] = sum_of(totals)
    result[SCALE] = rounding_scale(peaks, sums, largest_integer) if largest_integer else 1.0


@function
def start_result(result: Pointer, size: int, sink: float) -> None:
    """The result of no keys but a sink, whose score is minus infinity if there is none."""
    result[_PEAK] = _whole_peak(sink * LOG2_E)
    result[_TOTAL] = max_of(exp2(splat(sink * LOG2_E - result[_PEAK])))
    for i in range(0, size, WIDTH):
        store(result + HEADER + i, 0.0)


@inlined
def merge(result: Pointer, block_result: Pointer, size: int) -> None:
    """Add the next block's result. One in which all keys are hidden changes no bit."""
    peak = max(result[_PEAK], block_result[_PEAK])
    own_share = power_of_two(result[_PEAK] - peak)
    block_share = power_of_two(block_result[_PEAK] - peak)
    result[_PEAK] = peak
    result[_TOTAL] = result[_TOTAL] * own_share + block_result[_TOTAL] * block_share

    block_scale = block_share * block_result[SCALE]
    for i in range(HEADER, HEADER + size, WIDTH):
        store(result + i, fma(load(block_result + i), block_scale, load(result + i) * own_share))


@function
def finish_result(out: Pointer, result: Pointer, size: int) -> None:
    inverse = 1.0 / result[_TOTAL]
    for i in range(0, size, WIDTH):
        store_part(out + i, load(result + HEADER + i) * inverse, size - i)
