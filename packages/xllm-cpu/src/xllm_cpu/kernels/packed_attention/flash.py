"""The kernel of packed attention.

A task rounds a block of keys and values into its thread's memory, takes all its queries through
that block, and goes on to the next. So nothing but the result is written for a whole step.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import function, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import splat, store_part
from xllm_cpu.kernels.packed_attention.block import BLOCK, round_keys, round_values
from xllm_cpu.kernels.packed_attention.panel import Bias, attend_keys, finish_panel, start_panel
from xllm_cpu.kernels.packed_attention.workspace import Scratch, Workspace, lay_out, panel_of
from xllm_cpu.launcher import Task
from xllm_cpu.machine import WIDTH


class Batch(NamedTuple):
    """The op's inputs."""

    q: Pointer
    k: Pointer
    v: Pointer
    starts: Pointer
    sequences: int
    first_query: int


class Scoring(NamedTuple):
    """How one layer scores its keys, in base 2."""

    head_size: int
    heads_per_kv_head: int
    scale: float
    window: int
    """It only says which keys to skip. The bias hides the others that lie outside it."""
    bias: Bias


class _Span(NamedTuple):
    """One head's queries in some consecutive rows of a sequence."""

    q: Pointer
    position: int
    """Of the first."""
    rows: int
    head: int


@inlined
def _attend_block(work: Workspace, span: _Span, start: int, keys: int, scoring: Scoring) -> None:
    """Take the rounded block, whose first key is at `start`, into the panels that see it."""
    size = scoring.head_size
    bias = Bias(at(scoring.bias.center, span.head), scoring.bias.farthest)
    for row in range(0, span.rows, WIDTH):
        position = span.position + row - start
        first = max(position - scoring.window, 0) // WIDTH * WIDTH
        end = min(position + WIDTH + scoring.window, keys)
        if first < end:
            attend_keys(panel_of(work, row, size), work, first, end, position, bias, size)


@inlined
def _attend_span(
    out: Pointer, work: Workspace, span: _Span, k: Pointer, v: Pointer, keys: int, scoring: Scoring
) -> None:
    """`k` and `v` are those of the span's head and sequence."""
    size = scoring.head_size
    for row in range(0, span.rows, WIDTH):
        rows = min(WIDTH, span.rows - row)
        start_panel(panel_of(work, row, size), at(span.q, row), rows, size, scoring.scale)

    first_block = max(span.position - scoring.window, 0) // BLOCK * BLOCK
    end = min(span.position + span.rows + scoring.window, keys)
    for start in range(first_block, end, BLOCK):
        block_keys = min(BLOCK, keys - start)
        round_keys(work.keys, at(k, start), block_keys, size)
        round_values(work.values, at(v, start), block_keys, size)
        _attend_block(work, span, start, block_keys, scoring)

    for row in range(0, span.rows, WIDTH):
        rows = min(WIDTH, span.rows - row)
        finish_panel(at(out, row), panel_of(work, row, size), rows, size)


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
