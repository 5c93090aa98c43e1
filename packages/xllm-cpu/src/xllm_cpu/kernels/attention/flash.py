"""The attention kernel, which goes block by block as FlashAttention does, and the merge."""

from typing import NamedTuple

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.jit.vectors import load, load_part, magnitude, maximum, splat, store_narrow
from xllm_cpu.kernels.attention.block import (
    END_KEY,
    FIRST_KEY,
    FIRST_PARTIAL,
    OFFSET_ROWS,
    RANGE_COLUMNS,
    SCORE_ROWS,
    Keys,
    Queries,
    Workspace,
    attend_block,
)
from xllm_cpu.kernels.attention.cache import KEY_SCALES, Cache, of_head
from xllm_cpu.kernels.attention.plan import (
    BLOCK,
    FIRST_PAGE,
    HAS_NEXT,
    LAST_KEY,
    PARTIALS,
    POSITION,
    SPAN,
    START_POSITION,
    START_ROW,
    WHOLE,
    Plan,
    share_block,
    span_keys,
)
from xllm_cpu.kernels.attention.softmax import (
    HEADER,
    finish_result,
    merge,
    rounding_scale,
    start_result,
)
from xllm_cpu.kernels.attention.squares import largest_integer
from xllm_cpu.launcher import Task
from xllm_cpu.machine import TILE_ROWS, WIDTH


class Scoring(NamedTuple):
    """How one layer scores its keys."""

    heads: int
    queries_per_token: int
    scale: float
    window: int
    is_chunked: int
    soft_cap: float
    """0 for none."""
    sinks: Pointer
    """Minus infinity for none."""


class Scratch(NamedTuple):
    """A row of each for every thread, as long as `scratch_sizes` says."""

    floats: Pointer
    operands: Pointer
    integers: Pointer
    transposed: Pointer
    most_queries: int


def scratch_sizes(most_queries: int, padded_head: int) -> tuple[int, int, int]:
    """Of `floats`, `operands` and `integers`, as `lay_out` fills them."""
    results = (TILE_ROWS + most_queries) * (HEADER + padded_head)
    floats = SCORE_ROWS * BLOCK + results + most_queries
    operands = TILE_ROWS * BLOCK + most_queries * padded_head
    integers = OFFSET_ROWS * (BLOCK // WIDTH) * (padded_head // WIDTH)
    return floats, operands, integers + most_queries * RANGE_COLUMNS


@inlined
def lay_out(scratch: Scratch, thread: int, head_size: int) -> tuple[Workspace, Queries]:
    squares = ceil_div(head_size, WIDTH)
    strips = BLOCK // WIDTH

    scores = strided(at(scratch.floats, thread), BLOCK)
    tile_results = strided(at(scores, SCORE_ROWS), HEADER + squares * WIDTH)
    results = at(tile_results, TILE_ROWS)
    scales = at(results, scratch.most_queries)

    weights = strided(at(scratch.operands, thread), TILE_ROWS * WIDTH)
    operands = strided(at(weights, strips), scratch.most_queries * WIDTH)
    offsets = strided(at(scratch.integers, thread), strips * squares)
    ranges = strided(at(offsets, OFFSET_ROWS), RANGE_COLUMNS)

    work = Workspace(offsets, at(scratch.transposed, thread), scores, weights, tile_results)
    return work, Queries(operands, scales, ranges, results)


@inlined
def _first_key(position: int, scoring: Scoring) -> int:
    if scoring.is_chunked:
        return position // scoring.window * scoring.window
    return max(position + 1 - scoring.window, 0)


@inlined
def round_query(operands: Pointer, q: Pointer, cache: Cache) -> float:
    """Store a query as it is to meet the cache's keys, and return its scale."""
    size = cache.head_size
    channel_scales = at(cache.channel_scales, KEY_SCALES)
    scale = 1.0
    if largest_integer(cache.memory):
        peaks = splat(0.0)
        sums = splat(0.0)
        for i in range(0, size, WIDTH):
            magnitudes = magnitude(load_part(q + i, size - i) * load(channel_scales + i))
            peaks = maximum(magnitudes, peaks)
            sums = sums + magnitudes
        scale = rounding_scale(peaks, sums, largest_integer(cache.memory))

    for i in range(0, size, WIDTH):
        balanced = load_part(q + i, size - i) * load(channel_scales + i)
        store_narrow(at(operands, i // WIDTH), balanced * (1.0 / scale))
    return scale


@function
def start_queries(
    queries: Queries, q: Pointer, span: Pointer, first_head: int, cache: Cache, scoring: Scoring
) -> None:
    query = 0
    for index in range(span[SPAN]):
        token = at(span, index)
        for head in range(first_head, first_head + scoring.queries_per_token):
            source = at(q, index) + head * cache.head_size
            scale = round_query(queries.operands + query * WIDTH, source, cache)
            queries.scales[query] = scale * scoring.scale
            start_result(at(queries.results, query), cache.value_size, scoring.sinks[head])

            seen = at(queries.ranges, query)
            seen[FIRST_KEY] = _first_key(token[POSITION], scoring)
            seen[END_KEY] = token[LAST_KEY] + 1
            is_split = token[PARTIALS] != WHOLE
            seen[FIRST_PARTIAL] = token[PARTIALS] * scoring.heads + head if is_split else WHOLE
            query += 1


@function
def _visible_keys(run: Pointer, tokens: int, pages: Pointer, block: int, scoring: Scoring) -> Keys:
    """The strips of a block that any of these tokens sees. They may be none."""
    start = block + BLOCK
    end = block
    for index in range(tokens):
        token = at(run, index)
        start = min(start, _first_key(token[POSITION], scoring))
        end = max(end, token[LAST_KEY] + 1)
    return Keys(
        pages + run[FIRST_PAGE], max(start, block) // WIDTH * WIDTH, min(end, block + BLOCK)
    )


@inlined
def _next_keys(span: Pointer, done: int, pages: Pointer, block: int, scoring: Scoring) -> Keys:
    """What is likely to be read once so many of a span's tokens are done with a block."""
    if done < span[SPAN]:
        return _visible_keys(at(span, done), 1, pages, block, scoring)
    if span[LAST_KEY] >= block + BLOCK:
        return _visible_keys(span, 1, pages, block + BLOCK, scoring)

    last = at(span, done - 1)
    following = at(last, last[HAS_NEXT])
    first_block = _first_key(following[POSITION], scoring) // BLOCK * BLOCK
    return _visible_keys(following, 1, pages, first_block, scoring)


@inlined
def _run_length(span: Pointer, first: int, pages: Pointer, page_size: int, block: int) -> int:
    """How many of a span's tokens, from `first` on, read the same keys in a block."""
    end = first + 1
    while end < span[SPAN] and share_block(at(span, first), at(span, end), pages, page_size, block):
        end += 1
    return end - first


@inlined
def _attend_runs(
    work: Workspace,
    cache: Cache,
    queries: Queries,
    span: Pointer,
    pages: Pointer,
    block: int,
    scoring: Scoring,
    partials: Pointer,
) -> None:
    """Attend to one block, for each run of the span's tokens that read the same keys there."""
    block_partials = at(partials, block // BLOCK * scoring.heads)
    first = 0
    while first < span[SPAN]:
        tokens = _run_length(span, first, pages, cache.page_size, block)
        keys = _visible_keys(at(span, first), tokens, pages, block, scoring)
        if keys.start < keys.end:
            attend_block(
                work,
                cache,
                queries,
                first * scoring.queries_per_token,
                tokens * scoring.queries_per_token,
                keys,
                _next_keys(span, first + tokens, pages, block, scoring),
                scoring.soft_cap,
                block_partials,
            )
        first += tokens


@inlined
def finish_queries(out: Pointer, queries: Queries, tokens: int, heads: int, size: int) -> None:
    for token in range(tokens):
        for head in range(heads):
            result = at(queries.results, token * heads + head)
            finish_result(at(out, token) + head * size, result, size)


def attend(
    task: Task,
    out: Pointer,
    q: Pointer,
    layer_cache: Cache,
    plan: Plan,
    shares: int,
    scoring: Scoring,
    scratch: Scratch,
    partials: Pointer,
) -> None:
    """One share of the plan for one KV head. Split spans are left to `merge_partials`."""
    kv_head, index = divmod(task.column, shares)
    share = at(plan.shares, index)
    next_share = at(share, 1)
    cache = of_head(layer_cache, kv_head)
    first_head = kv_head * scoring.queries_per_token
    work, queries = lay_out(scratch, task.thread, cache.head_size)

    row = share[START_ROW]
    position = share[START_POSITION]
    while (row, position) < (next_share[START_ROW], next_share[START_POSITION]):
        span = at(plan.rows, row)
        start, end = span_keys(span, scoring.window)
        if row == next_share[START_ROW]:
            end = next_share[START_POSITION]

        start_queries(queries, at(q, row), span, first_head, cache, scoring)
        for block in range(max(start, position), end, BLOCK):
            _attend_runs(work, cache, queries, span, plan.pages, block, scoring, partials)
        if span[PARTIALS] == WHOLE:
            own_out = at(out, row) + first_head * cache.value_size
            finish_queries(
                own_out, queries, span[SPAN], scoring.queries_per_token, cache.value_size
            )

        row += span[SPAN]
        position = 0


def merge_partials(
    task: Task,
    out: Pointer,
    plan_rows: Pointer,
    scoring: Scoring,
    size: int,
    scratch: Pointer,
    partials: Pointer,
) -> None:
    """Finish one head of the tokens whose spans were split."""
    head = task.column
    result = at(scratch, task.thread)
    for row in range(task.start, task.stop):
        token = at(plan_rows, row)
        if token[PARTIALS] == WHOLE:
            continue

        start_result(result, size, scoring.sinks[head])
        first_block = _first_key(token[POSITION], scoring) // BLOCK
        for block in range(first_block, token[LAST_KEY] // BLOCK + 1):
            merge(result, at(partials, (token[PARTIALS] + block) * scoring.heads + head), size)
        finish_result(at(out, row) + head * size, result, size)
