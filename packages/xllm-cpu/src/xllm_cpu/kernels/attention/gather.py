"""The kernels of attention over chosen keys, which read no other.

Here a strip of the cache holds its tokens one after the other, not in squares, and then their
scales. A token's chosen keys count as its context: each block of them is gathered into squares, and
all of its heads then attend to that as `flash` does to a block of the cache.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, prefetch
from xllm_cpu.jit.vectors import store_narrow
from xllm_cpu.kernels.attention.block import Keys, attend_block
from xllm_cpu.kernels.attention.cache import (
    KEY_INVERSES,
    Cache,
    balanced_channels,
    strip_offsets,
    token_scale,
    token_scales,
)
from xllm_cpu.kernels.attention.flash import (
    Scoring,
    Scratch,
    finish_queries,
    lay_out,
    start_queries,
)
from xllm_cpu.kernels.attention.plan import (
    BLOCK,
    FIRST_PAGE,
    LAST_KEY,
    PARTIALS,
    SLOT,
    START_POSITION,
    START_ROW,
    WHOLE,
    Plan,
)
from xllm_cpu.kernels.attention.squares import (
    SQUARE,
    copy_two_depths,
    largest_integer,
    transpose,
)
from xllm_cpu.launcher import Task
from xllm_cpu.machine import WIDTH

GATHERED_STRIPS = BLOCK // WIDTH
_TOKENS_AHEAD = 4  # of the one that is copied, memory is asked for so many


class ChosenKeys(NamedTuple):
    """A layer's keys, which of them each row sees, and room to gather those."""

    cache: Cache
    positions: Pointer
    gathered: Pointer
    """For each thread, a block's keys and then its values."""
    page_table: Pointer
    """Of that room, which is page 0 for every block."""


@inlined
def _token_at(cache: Cache, slot: int) -> tuple[Pointer, Pointer]:
    """Where a token's channels lie, and its scale if they are integers."""
    offset, _ = strip_offsets(cache, slot)
    strip = cache.memory + offset
    padded_head = ceil_div(cache.head_size, WIDTH) * WIDTH
    return strip + slot % WIDTH * padded_head, token_scales(cache, strip) + slot % WIDTH


def write_tokens(task: Task, cache: Cache, k: Pointer, v: Pointer, plan_rows: Pointer) -> None:
    inverses = at(cache.channel_scales, KEY_INVERSES)
    for row in range(task.start, task.stop):
        channels, stored_scale = _token_at(cache, at(plan_rows, row)[SLOT])
        scale = token_scale(cache, at(k, row), inverses)
        if largest_integer(channels):
            stored_scale[0] = scale

        for i in range(0, cache.head_size, WIDTH):
            balanced = balanced_channels(cache, at(k, row), inverses, i)
            store_narrow(channels + i, balanced * (1.0 / scale))


@inlined
def _chosen_token(cache: Cache, keys: Keys, positions: Pointer, i: int) -> tuple[Pointer, Pointer]:
    """The `i`th of a row's chosen keys. Those past the end repeat the last."""
    page, offset = divmod(positions[min(i, keys.end - 1)], cache.page_size)
    return _token_at(cache, keys.pages[page] * cache.page_size + offset)


@function
def _gather(block: Cache, cache: Cache, keys: Keys, positions: Pointer) -> None:
    """Copy the chosen keys with these numbers to `block`, as its values and as its keys."""
    for start in range(keys.start, keys.end, WIDTH):
        key_offset, value_offset = strip_offsets(block, start - keys.start)
        key_squares = block.memory + key_offset
        value_squares = block.memory + value_offset

        for token in range(0, WIDTH, 2):
            i = start + token
            first, first_scale = _chosen_token(cache, keys, positions, i)
            second, second_scale = _chosen_token(cache, keys, positions, i + 1)
            first_ahead, _ = _chosen_token(cache, keys, positions, i + _TOKENS_AHEAD)
            second_ahead, _ = _chosen_token(cache, keys, positions, i + _TOKENS_AHEAD + 1)
            for channel in range(0, cache.head_size, WIDTH):
                prefetch(first_ahead + channel)
                prefetch(second_ahead + channel)
                target = value_squares + (channel + token) * WIDTH
                copy_two_depths(target, first + channel, second + channel)

            if largest_integer(cache.memory):
                for squares in (key_squares, value_squares):
                    token_scales(block, squares)[token] = first_scale[0]
                    token_scales(block, squares)[token + 1] = second_scale[0]

        for square in range(ceil_div(cache.head_size, WIDTH)):
            transpose(key_squares + square * SQUARE, value_squares + square * SQUARE)


@inlined
def _gathered_block(chosen: ChosenKeys, thread: int) -> Cache:
    """A cache of one page, with values of its own."""
    cache = chosen.cache
    return Cache(
        at(chosen.gathered, thread),
        GATHERED_STRIPS,
        cache.keys_size,
        0,
        1,
        cache.channel_scales,
        cache.head_size,
        cache.value_size,
        BLOCK,
    )


def attend_to_chosen(
    task: Task,
    out: Pointer,
    q: Pointer,
    chosen: ChosenKeys,
    plan: Plan,
    shares: int,
    scoring: Scoring,
    scratch: Scratch,
    partials: Pointer,
) -> None:
    """One share of the plan for one group of heads. Each token is a span of its own."""
    group, index = divmod(task.column, shares)
    share = at(plan.shares, index)
    next_share = at(share, 1)
    heads = scoring.queries_per_token
    block = _gathered_block(chosen, task.thread)
    work, queries = lay_out(scratch, task.thread, block.head_size)
    no_keys = Keys(chosen.page_table, 0, 0)

    row = share[START_ROW]
    position = share[START_POSITION]
    while (row, position) < (next_share[START_ROW], next_share[START_POSITION]):
        token = at(plan.rows, row)
        pages = plan.pages + token[FIRST_PAGE]
        end = token[LAST_KEY] + 1
        if row == next_share[START_ROW]:
            end = next_share[START_POSITION]

        start_queries(queries, at(q, row), token, group * heads, block, scoring)
        for start in range(position, end, BLOCK):
            stop = min(start + BLOCK, end)
            _gather(block, chosen.cache, Keys(pages, start, stop), at(chosen.positions, row))
            keys = Keys(chosen.page_table, start, stop)
            block_partials = at(partials, start // BLOCK * scoring.heads)
            attend_block(
                work, block, queries, 0, heads, keys, no_keys, scoring.soft_cap, block_partials
            )
        if token[PARTIALS] == WHOLE:
            own_out = at(out, row) + group * heads * block.value_size
            finish_queries(own_out, queries, 1, heads, block.value_size)

        row += 1
        position = 0
