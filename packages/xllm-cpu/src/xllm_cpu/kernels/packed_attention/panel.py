"""The attention of a panel of queries. Scores are in base 2.

Each query keeps one lane throughout: keys times queries give a vector for each key, and values
times weights one for each channel. So the softmax never looks across lanes, and has no work to do
for each query by itself, which would outweigh the products of short sequences with small heads.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import (
    exp2,
    fma,
    load,
    load_part,
    magnitude,
    maximum,
    rough_exp2,
    splat,
    store,
    store_part,
    where_at_least,
)
from xllm_cpu.kernels.attention.product import multiply_panel
from xllm_cpu.kernels.attention.softmax import LOWEST_PEAK, rounding_scales
from xllm_cpu.kernels.attention.squares import largest_integer, store_two_depths
from xllm_cpu.kernels.packed_attention.block import transpose_square
from xllm_cpu.kernels.packed_attention.workspace import Panel, Workspace
from xllm_cpu.machine import WIDTH


class Bias(NamedTuple):
    """What is added to scores, by the query's position less the key's."""

    center: Pointer
    """Where each head has the distance 0."""
    farthest: int
    """`WIDTH` copies of the value there lie beyond it on each side. It is negative for no bias."""


@function
def start_panel(panel: Panel, q: Pointer, rows: int, head_size: int, scale: float) -> None:
    store(panel.peaks, LOWEST_PEAK)
    store(panel.totals, 0.0)
    for channel in range(0, head_size, WIDTH):
        for row in range(WIDTH):
            count = head_size - channel
            query = load_part(at(q, row) + channel, count) if row < rows else splat(0.0)
            store(at(panel.queries, channel + row), query * scale)
            store(at(panel.sums, channel + row), 0.0)
        transpose_square(at(panel.queries, channel))


@function
def finish_panel(out: Pointer, panel: Panel, rows: int, head_size: int) -> None:
    inverses = 1.0 / load(panel.totals)
    for channel in range(head_size):
        store(at(panel.sums, channel), load(at(panel.sums, channel)) * inverses)

    for channel in range(0, head_size, WIDTH):
        square = at(panel.sums, channel)
        transpose_square(square)
        for row in range(rows):
            store_part(at(out, row) + channel, load(at(square, row)), head_size - channel)


@inlined
def _round_queries(work: Workspace, queries: Pointer, head_size: int) -> None:
    """They take over the keys' scales."""
    key_scales = work.keys.scales
    peaks = splat(0.0)
    sums = splat(0.0)
    for channel in range(head_size):
        magnitudes = magnitude(load(at(queries, channel)) * key_scales[channel])
        peaks = maximum(magnitudes, peaks)
        sums = sums + magnitudes

    scales = rounding_scales(peaks, sums, largest_integer(work.panel))
    store(work.scales, scales)
    inverses = 1.0 / scales
    for channel in range(0, ceil_div(head_size, WIDTH) * WIDTH, 2):
        even = load(at(queries, channel)) * key_scales[channel]
        odd = load(at(queries, channel + 1)) * key_scales[channel + 1]
        store_two_depths(work.panel + channel * WIDTH, even * inverses, odd * inverses)


@inlined
def _add_bias(scores: Pointer, keys: int, position: int, bias: Bias) -> None:
    for key in range(keys):
        distance = min(max(position - key, -bias.farthest - WIDTH), bias.farthest)
        store(at(scores, key), load(at(scores, key)) + load(bias.center + distance))


@inlined
def _weigh(work: Workspace, keys: int) -> tuple[Vector, Vector]:
    """Turn scores into a panel of weights. Returns the scores' peaks and the weights' totals."""
    scores = work.product
    largest = largest_integer(work.panel)

    peaks = splat(LOWEST_PEAK)
    for key in range(keys):
        peaks = maximum(load(at(scores, key)), peaks)

    totals = splat(0.0)
    for key in range(keys):
        exponents = load(at(scores, key)) - peaks
        weights = rough_exp2(exponents) if largest else exp2(exponents)
        totals = totals + weights
        store(at(scores, key), weights)

    depth = ceil_div(keys, WIDTH) * WIDTH
    for key in range(keys, depth):
        store(at(scores, key), 0.0)

    scales = rounding_scales(splat(1.0), totals, largest)
    store(work.scales, scales)
    inverses = 1.0 / scales
    for key in range(0, depth, 2):
        even = load(at(scores, key))
        odd = load(at(scores, key + 1))
        store_two_depths(work.panel + key * WIDTH, even * inverses, odd * inverses)
    return peaks, totals


@inlined
def _merge(panel: Panel, work: Workspace, peaks: Vector, totals: Vector, head_size: int) -> None:
    """Add a block's results. In a lane that sees none of its keys, that changes no bit."""
    own_peaks = load(panel.peaks)
    own_shares = where_at_least(own_peaks, peaks, 1.0, exp2(own_peaks - peaks))
    shares = where_at_least(peaks, own_peaks, 1.0, exp2(peaks - own_peaks))
    store(panel.peaks, maximum(peaks, own_peaks))
    store(panel.totals, fma(totals, shares, load(panel.totals) * own_shares))

    for channel in range(head_size):
        sums = load(at(work.product, channel)) * work.values.scales[channel]
        own_sums = at(panel.sums, channel)
        store(own_sums, fma(sums, shares, load(own_sums) * own_shares))


@function
def attend_keys(
    panel: Panel, work: Workspace, first: int, end: int, position: int, bias: Bias, head_size: int
) -> None:
    """Take in keys `first:end` of the rounded block, from which `position` is counted too.

    `first` is a multiple of `WIDTH`, and `position` is that of the panel's first query.
    """
    keys = end - first
    key_rows = work.keys.operands + first * WIDTH
    value_rows = at(work.values.operands, first // WIDTH)

    _round_queries(work, panel.queries, head_size)
    multiply_panel(work.product, key_rows, keys, work.panel, work.offsets, head_size, work.scales)
    if bias.farthest >= 0:
        _add_bias(work.product, keys, position - first, bias)
    peaks, totals = _weigh(work, keys)
    multiply_panel(work.product, value_rows, head_size, work.panel, work.offsets, keys, work.scales)
    _merge(panel, work, peaks, totals, head_size)
