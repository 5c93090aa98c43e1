"""The attention kernel: an online softmax over blocks of keys, as in FlashAttention.

A task has one KV head and a span of tokens. Its queries are those tokens' heads that share the KV
head, token by token.
"""

import math
from typing import NamedTuple

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.matmul import Shape, matmul
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.jit.tiles import STREAMS
from xllm_cpu.jit.vectors import (
    copy,
    exp,
    load,
    load_part,
    max_of,
    maximum,
    splat,
    store,
    store_part,
    sum_of,
    transpose,
)
from xllm_cpu.kernels.attention.cache import Cache, from_head, keys_at, values_after
from xllm_cpu.kernels.attention.plan import (
    BLOCK,
    FIRST_PAGE,
    HAS_NEXT,
    POSITION,
    SPAN,
    Plan,
    share_block,
)
from xllm_cpu.launcher import Task
from xllm_cpu.machine import WIDTH

# A query's row of scores has a block's scores, and then the softmax's running maximum and sum.
SCORE_ROW = BLOCK + WIDTH
_RUNNING_MAX = BLOCK
_RUNNING_SUM = BLOCK + 1

_GATHER_ABOVE = 12  # queries; for more it pays to copy a block's values into one piece


class Scoring(NamedTuple):
    """How one layer scores its keys."""

    queries_per_token: int
    scale: float
    window: int
    soft_cap: float
    """0 for none."""


class Scratch(NamedTuple):
    """Room for each thread: its queries' state, and a block's values."""

    floats: Pointer
    gathered: Pointer


class _State(NamedTuple):
    """A row of each for each query."""

    scores: Pointer
    queries: Pointer
    outputs: Pointer
    """Not yet divided by the running sum."""


class _Keys(NamedTuple):
    """Positions `start:end` of the sequence that has these pages."""

    pages: Pointer
    start: int
    end: int


@function
def _start_queries(
    scratch: Pointer, q: Pointer, tokens: int, scoring: Scoring, head_size: int
) -> _State:
    """Lay out a task's state in its thread's scratch."""
    count = tokens * scoring.queries_per_token
    scores = strided(scratch, SCORE_ROW)
    queries = strided(at(scores, count), ceil_div(head_size, WIDTH) * WIDTH)
    outputs = at(queries, count)

    for token in range(tokens):
        for head in range(scoring.queries_per_token):
            query = token * scoring.queries_per_token + head
            source = at(q, token) + head * head_size
            for i in range(0, head_size, WIDTH):
                store(at(queries, query) + i, load_part(source + i, head_size - i) * scoring.scale)
                store(at(outputs, query) + i, 0.0)
            at(scores, query)[_RUNNING_MAX] = -3e38
            at(scores, query)[_RUNNING_SUM] = 0.0
    return _State(scores, queries, outputs)


@function
def _finish_queries(
    out: Pointer, state: _State, tokens: int, scoring: Scoring, head_size: int
) -> None:
    for token in range(tokens):
        for head in range(scoring.queries_per_token):
            query = token * scoring.queries_per_token + head
            total = at(state.scores, query)[_RUNNING_SUM]
            target = at(out, token) + head * head_size
            for i in range(0, head_size, WIDTH):
                store_part(target + i, load(at(state.outputs, query) + i) / total, head_size - i)


@function
def _cap_and_mask(scores: Pointer, count: int, visible: int, scoring: Scoring) -> None:
    """Apply the soft cap, and hide all but the window that ends before key `visible`."""
    cap = scoring.soft_cap
    if cap:
        for i in range(0, count, WIDTH):
            exponential = exp(load(scores + i) * (2.0 / cap))
            store(scores + i, cap - 2.0 * cap / (exponential + 1.0))  # cap * tanh(score / cap)

    for i in range(min(visible - scoring.window, count)):
        scores[i] = -math.inf
    for i in range(max(visible, 0), count):
        scores[i] = -math.inf


@function
def _update_softmax(scores: Pointer, count: int, output: Pointer, head_size: int) -> None:
    """Turn one query's scores into weights, and rescale its output so far to the new maximum."""
    peaks = splat(scores[_RUNNING_MAX])
    for i in range(0, count, WIDTH):
        peaks = maximum(load(scores + i), peaks)
    peak = max_of(peaks)

    total = splat(0.0)
    for i in range(0, count, WIDTH):
        weights = exp(load(scores + i) - peak)
        store(scores + i, weights)
        total = total + weights

    if peak != scores[_RUNNING_MAX]:
        decay = exp(splat(scores[_RUNNING_MAX] - peak))
        for i in range(0, head_size, WIDTH):
            store(output + i, load(output + i) * decay)
        scores[_RUNNING_MAX] = peak
        scores[_RUNNING_SUM] *= max_of(decay)
    scores[_RUNNING_SUM] += sum_of(total)


@inlined
def _score_keys(state: _State, queries: int, cache: Cache, keys: _Keys) -> None:
    """`scores = queries @ keys`, while the keys' values are fetched."""
    shape = Shape(1, WIDTH, cache.head_size, 0)
    for i in range(0, keys.end - keys.start, WIDTH):
        strip = keys_at(cache, keys.pages, keys.start + i)
        upcoming = strided(values_after(cache, strip), cache.head_size * WIDTH // STREAMS)
        matmul(state.scores + i, state.queries, queries, strip, shape, False, upcoming)


@inlined
def _add_values(state: _State, queries: int, cache: Cache, keys: _Keys, next_keys: _Keys) -> None:
    """`outputs += scores @ values` strip by strip, while the next keys are fetched."""
    count = keys.end - keys.start
    panels = ceil_div(cache.head_size, WIDTH)
    for i in range(0, count, WIDTH):
        strip = keys_at(cache, keys.pages, keys.start + i)
        values = strided(values_after(cache, strip), WIDTH * WIDTH)
        shape = Shape(panels, WIDTH, min(WIDTH, count - i), 0)

        next_strip = keys_at(cache, next_keys.pages, min(next_keys.start + i, next_keys.end - 1))
        upcoming = strided(next_strip, cache.head_size * WIDTH // STREAMS)
        matmul(state.outputs, state.scores + i, queries, values, shape, True, upcoming)


@inlined
def _add_gathered_values(
    state: _State, queries: int, cache: Cache, keys: _Keys, gathered: Pointer
) -> None:
    """`outputs += scores @ values` in one product, on a copy of the values."""
    count = keys.end - keys.start
    panels = ceil_div(cache.value_size, WIDTH)
    for i in range(0, count, WIDTH):
        strip = keys_at(cache, keys.pages, keys.start + i)
        values = strided(values_after(cache, strip), WIDTH * WIDTH)
        for panel in range(panels):
            if cache.is_latent:
                transpose(at(gathered, panel) + i * WIDTH, at(values, panel))
                continue
            for token in range(WIDTH):
                copy(at(gathered, panel) + (i + token) * WIDTH, at(values, panel) + token * WIDTH)

    shape = Shape(panels, WIDTH, count, 0)
    matmul(state.outputs, state.scores, queries, gathered, shape, True, gathered)


@function
def _position_range(tokens: Pointer, count: int) -> tuple[int, int]:
    """The earliest and the latest position of these tokens."""
    earliest = tokens[POSITION]
    latest = tokens[POSITION]
    for i in range(1, count):
        earliest = min(earliest, at(tokens, i)[POSITION])
        latest = max(latest, at(tokens, i)[POSITION])
    return earliest, latest


@function
def _next_keys(run: Pointer, tokens: int, pages: Pointer, block: int, end: int) -> _Keys:
    """What is likely to be read after this block: the run's next, or the next token's first."""
    if block + BLOCK < end:
        return _Keys(pages + run[FIRST_PAGE], block + BLOCK, end)
    last = at(run, tokens - 1)
    following = at(last, last[HAS_NEXT])
    return _Keys(pages + following[FIRST_PAGE], 0, following[POSITION] + 1)


@inlined
def _attend_block(
    state: _State,
    run: Pointer,
    tokens: int,
    block: int,
    cache: Cache,
    pages: Pointer,
    scoring: Scoring,
    gathered: Pointer,
) -> None:
    """Attend to one block of keys, for a run of tokens that all read the same ones there."""
    _, latest = _position_range(run, tokens)
    if latest < block:
        return
    keys = _Keys(pages + run[FIRST_PAGE], block, min(block + BLOCK, latest + 1))
    queries = tokens * scoring.queries_per_token
    _score_keys(state, queries, cache, keys)

    padded_keys = ceil_div(keys.end - block, WIDTH) * WIDTH
    for token in range(tokens):
        visible = at(run, token)[POSITION] + 1 - block
        for head in range(scoring.queries_per_token):
            query = token * scoring.queries_per_token + head
            scores = at(state.scores, query)
            _cap_and_mask(scores, padded_keys, visible, scoring)
            _update_softmax(scores, padded_keys, at(state.outputs, query), cache.value_size)

    if queries > _GATHER_ABOVE or cache.is_latent:
        _add_gathered_values(state, queries, cache, keys, gathered)
    else:
        _add_values(state, queries, cache, keys, _next_keys(run, tokens, pages, block, latest + 1))


def attend(
    task: Task,
    out: Pointer,
    q: Pointer,
    layer_cache: Cache,
    plan: Plan,
    scoring: Scoring,
    scratch: Scratch,
) -> None:
    tokens = at(plan.rows, task.start)
    span = tokens[SPAN]
    if span == 0:
        return
    cache = from_head(layer_cache, task.column)
    first_head = task.column * scoring.queries_per_token
    floats = at(scratch.floats, task.thread)
    gathered = strided(at(scratch.gathered, task.thread), BLOCK * WIDTH)
    own_queries = at(q, task.start) + first_head * cache.head_size
    state = _start_queries(floats, own_queries, span, scoring, cache.head_size)

    earliest, latest = _position_range(tokens, span)
    first_visible = max(earliest + 1 - scoring.window, 0)
    for block in range(first_visible // BLOCK * BLOCK, latest + 1, BLOCK):
        first = 0
        while first < span:
            run = at(tokens, first)
            length = 1
            while first + length < span and share_block(
                run, at(run, length), plan.pages, cache.page_size, block
            ):
                length += 1

            query = first * scoring.queries_per_token
            run_state = _State(
                at(state.scores, query), at(state.queries, query), at(state.outputs, query)
            )
            _attend_block(run_state, run, length, block, cache, plan.pages, scoring, gathered)
            first += length

    own_outputs = at(out, task.start) + first_head * cache.value_size
    _finish_queries(own_outputs, state, span, scoring, cache.value_size)
