"""Attention over one block of keys, for queries that all read the same pages there."""

from typing import NamedTuple

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load, load_part, store, store_narrow
from xllm_cpu.kernels.attention.cache import VALUE_SCALES, Cache, strip_offsets, token_scales
from xllm_cpu.kernels.attention.plan import WHOLE
from xllm_cpu.kernels.attention.product import Matrix, Upcoming, multiply
from xllm_cpu.kernels.attention.softmax import (
    HEADER,
    LOG2_E,
    SCALE,
    cap_scores,
    exponentiate,
    find_peak,
    mask_scores,
    merge,
)
from xllm_cpu.kernels.attention.squares import SQUARE, largest_integer, transpose
from xllm_cpu.machine import TILE_ROWS, WIDTH

# The columns of a query's row of `Queries.ranges`.
FIRST_KEY = 0
END_KEY = 1
FIRST_PARTIAL = 2  # its row of the partial results for block 0, or WHOLE
RANGE_COLUMNS = 3

# The rows of `Workspace.offsets`.
_KEYS, _VALUES, _UPCOMING = range(3)
OFFSET_ROWS = 4  # the upcoming squares take two

# `Workspace.scores` has a row for each query of a tile, and then these.
_KEY_SCALES = TILE_ROWS
_VALUE_SCALES = TILE_ROWS + 1
SCORE_ROWS = TILE_ROWS + 2


class Queries(NamedTuple):
    """A span's queries: for each token, the heads that share a KV head."""

    operands: Pointer
    """As `multiply` takes them."""
    scales: Pointer
    """What each one's scores are to be multiplied by."""
    ranges: Pointer
    results: Pointer
    """Over the blocks so far."""


class Workspace(NamedTuple):
    """A thread's memory for one block and one tile of queries."""

    offsets: Pointer
    """Where the block's squares lie, strip by strip."""
    transposed: Pointer
    """The values of latent attention."""
    scores: Pointer
    weights: Pointer
    """As `multiply` takes them."""
    results: Pointer


class Keys(NamedTuple):
    """Positions `start:end` of the sequence that has these pages. `start` is a strip's."""

    pages: Pointer
    start: int
    end: int


@inlined
def _offsets_of(cache: Cache, keys: Keys, strip: int) -> tuple[int, int]:
    page, offset = divmod(keys.start + strip * WIDTH, cache.page_size)
    return strip_offsets(cache, keys.pages[page] * cache.page_size + offset)


@function
def locate(work: Workspace, cache: Cache, keys: Keys) -> None:
    """Note where the keys and their values lie, and gather their tokens' scales."""
    count = keys.end - keys.start
    squares = ceil_div(cache.head_size, WIDTH)
    for strip in range(ceil_div(count, WIDTH)):
        key_offset, value_offset = _offsets_of(cache, keys, strip)
        for square in range(squares):
            at(work.offsets, _KEYS)[strip * squares + square] = key_offset + square * SQUARE
            at(work.offsets, _VALUES)[strip * squares + square] = value_offset + square * SQUARE

        if largest_integer(cache.memory):
            first = strip * WIDTH
            key_scales = token_scales(cache, cache.memory + key_offset)
            value_scales = token_scales(cache, cache.memory + value_offset)
            store(at(work.scores, _KEY_SCALES) + first, load(key_scales))
            # Those past the end are stale, and may be NaN.
            store(at(work.scores, _VALUE_SCALES) + first, load_part(value_scales, count - first))


@inlined
def located_keys(work: Workspace, cache: Cache, strips: int) -> Matrix:
    squares = ceil_div(cache.head_size, WIDTH)
    offsets = at(work.offsets, _KEYS)
    scales = at(work.scores, _KEY_SCALES)
    return Matrix(cache.memory, offsets, squares, 1, strips, cache.head_size, scales)


@function
def locate_upcoming(work: Workspace, cache: Cache, keys: Keys, tiles: int) -> Upcoming:
    """The squares of these keys and of their values in turn, so that memory sees two streams."""
    offsets = at(work.offsets, _UPCOMING)
    count = 0
    for strip in range(ceil_div(keys.end - keys.start, WIDTH)):
        key_offset, value_offset = _offsets_of(cache, keys, strip)
        for square in range(ceil_div(cache.head_size, WIDTH)):
            offsets[count] = key_offset + square * SQUARE
            offsets[count + cache.has_values] = value_offset + square * SQUARE
            count += 1 + cache.has_values
    return Upcoming(cache.memory, offsets, count, tiles)


@function
def _transpose_values(work: Workspace, cache: Cache, strips: int) -> None:
    """Make latent attention's values from its keys."""
    squares = ceil_div(cache.head_size, WIDTH)
    for strip in range(strips):
        for square in range(ceil_div(cache.value_size, WIDTH)):
            index = strip * squares + square
            source = cache.memory + at(work.offsets, _KEYS)[index]
            transpose(work.transposed + index * SQUARE, source)
            at(work.offsets, _VALUES)[index] = index * SQUARE


@inlined
def _weigh(
    work: Workspace,
    cache: Cache,
    queries: Queries,
    first: int,
    rows: int,
    keys: Keys,
    soft_cap: float,
) -> None:
    """Turn a tile's scores into weights. Each pass takes all rows, whose latencies then overlap."""
    largest = largest_integer(cache.memory)
    count = ceil_div(keys.end - keys.start, WIDTH) * WIDTH
    value_scales = at(work.scores, _VALUE_SCALES)
    scales = queries.scales + first

    for row in range(rows):
        scores = at(work.scores, row)
        seen = at(queries.ranges, first + row)
        if soft_cap:
            cap_scores(scores, count, scales[row], soft_cap)
        mask_scores(scores, count, seen[FIRST_KEY] - keys.start, seen[END_KEY] - keys.start)
        find_peak(at(work.results, row), scores, count, _to_base_2(scales[row], soft_cap))

    for row in range(rows):
        scale = _to_base_2(scales[row], soft_cap)
        exponentiate(
            at(work.results, row), at(work.scores, row), count, scale, value_scales, largest
        )

    for row in range(rows):
        inverse = 1.0 / at(work.results, row)[SCALE]
        for strip in range(count // WIDTH):
            weights = load(at(work.scores, row) + strip * WIDTH) * inverse
            store_narrow(at(work.weights, strip) + row * WIDTH, weights)


@inlined
def _to_base_2(scale: float, soft_cap: float) -> float:
    """What scores are multiplied by in the softmax. Capped ones are scaled already."""
    return LOG2_E if soft_cap else LOG2_E * scale


@inlined
def _keep_results(
    work: Workspace, queries: Queries, first: int, rows: int, size: int, partials: Pointer
) -> None:
    """Merge each of a tile's results into its query's, or leave it among the block's partials."""
    for row in range(rows):
        result = at(work.results, row)
        partial = at(queries.ranges, first + row)[FIRST_PARTIAL]
        if partial == WHOLE:
            merge(at(queries.results, first + row), result, size)
            continue
        for i in range(0, HEADER + size, WIDTH):
            store(at(partials, partial) + i, load(result + i))


@function
def attend_block(
    work: Workspace,
    cache: Cache,
    queries: Queries,
    first: int,
    count: int,
    keys: Keys,
    next_keys: Keys,
    soft_cap: float,
    partials: Pointer,
) -> None:
    """For `count` queries from `first` on. Meanwhile `next_keys` and their values are fetched."""
    length = keys.end - keys.start
    strips = ceil_div(length, WIDTH)
    squares = ceil_div(cache.head_size, WIDTH)
    locate(work, cache, keys)
    tiles = ceil_div(count, TILE_ROWS)
    upcoming = locate_upcoming(work, cache, next_keys, tiles)

    value_offsets = at(work.offsets, _VALUES)
    value_base = cache.memory
    if not cache.has_values:
        _transpose_values(work, cache, strips)
        value_base = work.transposed

    key_matrix = located_keys(work, cache, strips)
    panels = ceil_div(cache.value_size, WIDTH)
    channel_scales = at(cache.channel_scales, VALUE_SCALES)
    value_matrix = Matrix(value_base, value_offsets, 1, squares, panels, length, channel_scales)

    end = first + count
    for tiles_left in range(tiles, 0, -1):
        rows = (end - first) // tiles_left  # all tiles are about as high
        operands = queries.operands + first * WIDTH
        upcoming = multiply(work.scores, operands, rows, key_matrix, upcoming)
        _weigh(work, cache, queries, first, rows, keys, soft_cap)
        upcoming = multiply(work.results + HEADER, work.weights, rows, value_matrix, upcoming)
        _keep_results(work, queries, first, rows, cache.value_size, partials)
        first += rows
