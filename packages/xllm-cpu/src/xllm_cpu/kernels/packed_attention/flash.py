"""The kernel of packed attention, made of paged attention's products and softmax.

A task rounds a block of keys and values into its thread's memory, takes all its queries through
that block, and goes on to the next. So nothing but the result is written for a whole step.
"""

import math
from typing import NamedTuple

import numpy as np

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load, splat, store, store_part
from xllm_cpu.kernels.attention.product import Matrix, Upcoming, multiply
from xllm_cpu.kernels.attention.softmax import (
    HEADER,
    LOG2_E,
    exponentiate,
    find_peak,
    finish_result,
    mask_scores,
    merge,
    round_query,
    round_weights,
    start_result,
)
from xllm_cpu.kernels.attention.squares import largest_integer
from xllm_cpu.kernels.packed_attention.block import BLOCK, round_block
from xllm_cpu.kernels.packed_attention.workspace import Scratch, Workspace, lay_out
from xllm_cpu.launcher import Task
from xllm_cpu.machine import TILE_ROWS, WIDTH


class Batch(NamedTuple):
    """The op's inputs."""

    q: Pointer
    k: Pointer
    v: Pointer
    starts: Pointer
    sequences: int
    first_query: int


class Scoring(NamedTuple):
    """How one layer scores its keys."""

    head_size: int
    heads_per_kv_head: int
    scale: float
    window: int
    bias: Pointer
    """A row for each head, with `BLOCK` more copies of its first value and of its last."""
    bias_columns: int
    """Without those copies, or 0 for no bias."""


class _Span(NamedTuple):
    """One head's queries in some consecutive rows of a sequence."""

    q: Pointer
    position: int
    """Of the first, counted from the first key that it meets."""
    rows: int
    head: int


@inlined
def _add_bias(scores: Pointer, count: int, scale: float, bias: Pointer) -> None:
    for i in range(0, count, WIDTH):
        store(scores + i, fma(load(scores + i), scale, load(bias + i)))


@inlined
def _weigh(work: Workspace, tile: _Span, keys: int, scoring: Scoring) -> None:
    """Turn a tile's scores into weights. Each pass takes all rows, whose latencies then overlap."""
    count = ceil_div(keys, WIDTH) * WIDTH
    scales = work.query_scales

    for row in range(tile.rows):
        scores = at(work.scores, row)
        position = tile.position + row
        if scoring.bias_columns:
            column = min(max(scoring.bias_columns // 2 - position, -BLOCK), scoring.bias_columns)
            _add_bias(scores, count, scales[row], at(scoring.bias, tile.head) + BLOCK + column)
            scales[row] = 1.0

        end = min(position + scoring.window + 1, keys)
        mask_scores(scores, count, position - scoring.window, end)
        find_peak(at(work.tile_results, row), scores, count, LOG2_E * scales[row])

    largest = largest_integer(work.weights)
    for row in range(tile.rows):
        result = at(work.tile_results, row)
        exponentiate(result, at(work.scores, row), count, LOG2_E * scales[row], work.ones, largest)

    for row in range(tile.rows):
        result = at(work.tile_results, row)
        round_weights(work.weights + row * WIDTH, result, at(work.scores, row), count)


@inlined
def _attend_tile(work: Workspace, tile: _Span, block_keys: int, scoring: Scoring) -> None:
    """Leave the tile's results over the strips of the block that any of its rows sees."""
    size = scoring.head_size
    largest = largest_integer(work.queries)
    for row in range(tile.rows):
        operands = work.queries + row * WIDTH
        scale = round_query(operands, at(tile.q, row), work.keys.scales, size, largest)
        work.query_scales[row] = scale * scoring.scale

    first_strip = max(tile.position - scoring.window, 0) // WIDTH
    skipped = first_strip * WIDTH
    keys = min(tile.position + tile.rows + scoring.window, block_keys) - skipped
    squares = ceil_div(size, WIDTH)
    key_base = at(work.keys.strips, first_strip)
    value_base = at(work.values.strips, first_strip)
    key_matrix = Matrix(key_base, work.offsets, squares, 1, ceil_div(keys, WIDTH), size, work.ones)
    value_matrix = Matrix(value_base, work.offsets, 1, squares, squares, keys, work.values.scales)
    nothing = Upcoming(key_base, work.offsets, 0, 1)

    multiply(work.scores, work.queries, tile.rows, key_matrix, nothing)
    _weigh(work, _Span(tile.q, tile.position - skipped, tile.rows, tile.head), keys, scoring)
    multiply(work.tile_results + HEADER, work.weights, tile.rows, value_matrix, nothing)


@inlined
def _attend_block(work: Workspace, span: _Span, start: int, keys: int, scoring: Scoring) -> None:
    """Add the rounded block, whose first key is at `start`, to the results of those that see it."""
    position = span.position - start
    first = max(-scoring.window - position, 0)
    end = min(keys + scoring.window - position, span.rows)

    for tiles_left in range(ceil_div(end - first, TILE_ROWS), 0, -1):
        rows = (end - first) // tiles_left  # all tiles are about as high
        tile = _Span(at(span.q, first), position + first, rows, span.head)
        _attend_tile(work, tile, keys, scoring)
        for row in range(rows):
            merge(at(work.results, first + row), at(work.tile_results, row), scoring.head_size)
        first += rows


@inlined
def _attend_span(
    out: Pointer, work: Workspace, span: _Span, k: Pointer, v: Pointer, keys: int, scoring: Scoring
) -> None:
    """`k` and `v` are those of the span's head and sequence."""
    size = scoring.head_size
    for row in range(span.rows):
        start_result(at(work.results, row), size, -math.inf)

    first_block = max(span.position - scoring.window, 0) // BLOCK * BLOCK
    end = min(span.position + span.rows + scoring.window, keys)
    for start in range(first_block, end, BLOCK):
        block_keys = min(BLOCK, keys - start)
        round_block(work.keys, at(k, start), block_keys, size, np.bool_(True))
        round_block(work.values, at(v, start), block_keys, size, np.bool_(False))
        _attend_block(work, span, start, block_keys, scoring)

    for row in range(span.rows):
        finish_result(at(out, row), at(work.results, row), size)


@function
def _sequence_of(batch: Batch, row: int) -> int:
    """By bisection. The padding counts as one more sequence."""
    low = 0
    high = batch.sequences
    while low < high:
        middle = (low + high) // 2
        if batch.starts[middle + 1] <= row:
            low = middle + 1
        else:
            high = middle
    return low


def attend(task: Task, out: Pointer, batch: Batch, scoring: Scoring, scratch: Scratch) -> None:
    """Some rows of one head, sequence by sequence."""
    size = scoring.head_size
    head = task.column
    channel = head * size
    kv_channel = head // scoring.heads_per_kv_head * size
    work = lay_out(scratch, task.thread, size)

    row = task.start
    end = min(task.stop, batch.starts[batch.sequences] - batch.first_query)
    while row < end:
        sequence = _sequence_of(batch, batch.first_query + row)
        start = batch.starts[sequence]
        length = batch.starts[sequence + 1] - start
        position = batch.first_query + row - start

        span = _Span(at(batch.q, row) + channel, position, min(length - position, end - row), head)
        k = at(batch.k, start) + kv_channel
        v = at(batch.v, start) + kv_channel
        _attend_span(at(out, row) + channel, work, span, k, v, length, scoring)
        row += span.rows

    for padding in range(row, task.stop):
        for i in range(0, size, WIDTH):
            store_part(at(out, padding) + channel + i, splat(0.0), size - i)
