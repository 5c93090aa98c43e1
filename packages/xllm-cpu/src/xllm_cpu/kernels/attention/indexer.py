"""The kernels that score the indexer's keys, and choose the highest.

A key's score has the same bits whichever task computes it. With few rows, all threads score parts
of each context first. With many, a task scores a row by itself just before it chooses.
"""

import math
from typing import NamedTuple

import numpy as np

from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import any_at_least, fma, load, maximum, store
from xllm_cpu.kernels.attention.block import Keys, locate, locate_upcoming, located_keys
from xllm_cpu.kernels.attention.cache import Cache
from xllm_cpu.kernels.attention.flash import Scratch, lay_out, round_query
from xllm_cpu.kernels.attention.plan import BLOCK, FIRST_PAGE, POSITION, Plan
from xllm_cpu.kernels.attention.product import multiply
from xllm_cpu.kernels.selection import LOWEST, threshold
from xllm_cpu.launcher import Task
from xllm_cpu.machine import TILE_ROWS, WIDTH


class Index(NamedTuple):
    """What one layer's indexer has in a step."""

    q: Pointer
    weights: Pointer
    cache: Cache
    plan: Plan
    scratch: Scratch
    heads: int
    top_k: int


@function
def _add_heads(
    totals: Pointer, products: Pointer, factors: Pointer, heads: int, count: int
) -> None:
    """Add some heads' `factor * relu(product)` in order. A sum that is NaN becomes the lowest."""
    for i in range(0, count, WIDTH):
        total = load(totals + i)
        for head in range(heads):
            total = fma(maximum(load(at(products, head) + i), 0.0), factors[head], total)
        store(totals + i, maximum(total, LOWEST))


@function
def _score(scores: Pointer, index: Index, row: int, start: int, end: int, thread: int) -> None:
    """A row's scores of the keys at `start:end`. `start` is a block's."""
    cache = index.cache
    pages = index.plan.pages + at(index.plan.rows, row)[FIRST_PAGE]
    work, queries = lay_out(index.scratch, thread, cache.head_size)
    for head in range(index.heads):
        source = at(index.q, row) + head * cache.head_size
        scale = round_query(queries.operands + head * WIDTH, source, cache)
        queries.scales[head] = scale * at(index.weights, row)[head]

    tiles = ceil_div(index.heads, TILE_ROWS)
    for block in range(start, end, BLOCK):
        stop = min(block + BLOCK, end)
        locate(work, cache, Keys(pages, block, stop))
        matrix = located_keys(work, cache, ceil_div(stop - block, WIDTH))
        upcoming = locate_upcoming(work, cache, Keys(pages, stop, min(stop + BLOCK, end)), tiles)
        for i in range(block, stop, WIDTH):
            store(scores + i, 0.0)

        first = 0
        for tiles_left in range(tiles, 0, -1):
            heads = (index.heads - first) // tiles_left
            operands = queries.operands + first * WIDTH
            upcoming = multiply(work.scores, operands, heads, matrix, upcoming)
            _add_heads(scores + block, work.scores, queries.scales + first, heads, stop - block)
            first += heads


@function
def _keep_highest(chosen: Pointer, scores: Pointer, count: int, top_k: int) -> None:
    """The positions of the `top_k` highest scores in rising order. Of equal ones, the earliest."""
    store(scores + count, -math.inf)
    bound = threshold(scores, scores, np.bool_(False), count, float(top_k))
    ties_left = top_k
    for i in range(count):
        ties_left -= scores[i] > bound

    found = 0
    for start in range(0, count, WIDTH):
        if not any_at_least(load(scores + start), bound):
            continue
        for i in range(start, start + WIDTH):
            is_tie = scores[i] == bound
            if scores[i] > bound or (is_tie and ties_left > 0):
                chosen[found] = i
                found += 1
                ties_left -= is_tie


def score_parts(task: Task, scores: Pointer, index: Index, parts: int) -> None:
    """One part of each row's context, into that row of `scores`."""
    for row in range(task.start, task.stop):
        count = at(index.plan.rows, row)[POSITION] + 1
        part_size = ceil_div(count, parts * BLOCK) * BLOCK
        start = task.column * part_size
        if count > index.top_k and start < count:
            _score(at(scores, row), index, row, start, min(start + part_size, count), task.thread)


def choose(task: Task, chosen: Pointer, scores: Pointer, index: Index, are_scored: int) -> None:
    """Unless `score_parts` has filled `scores`, that has a row for each thread."""
    for row in range(task.start, task.stop):
        count = at(index.plan.rows, row)[POSITION] + 1
        if count <= index.top_k:
            for position in range(count):
                at(chosen, row)[position] = position
            continue

        own_scores = at(scores, row if are_scored else task.thread)
        if not are_scored:
            _score(own_scores, index, row, 0, count, task.thread)
        _keep_highest(at(chosen, row), own_scores, count, index.top_k)
