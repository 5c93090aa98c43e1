"""Paged flash attention, with an online softmax and split-KV. It also serves latent attention.

A program takes one task, and query heads that share a KV head. A task is some consecutive tokens of
one sequence, and one split of their keys. A row of the table of tasks has:

0. the first token's row in the batch
1. the number of tokens, which is 0 if the task is unused
2. the first token's position
3. where the sequence's pages start in `pages`
4. which split this is
5. how many splits there are; their tasks are neighbours

A row of the table of merges is for one token whose keys are split. It has the token's row in the
batch, its index in its tasks, the first of those tasks, and their number, which is 0 if unused.
"""

import triton.language as tl

from xllm_cuda.kernels import Varying, kernel
from xllm_cuda.kernels.activation import tanh

TASK_FIELDS = tl.constexpr(6)
MERGE_FIELDS = tl.constexpr(4)
MAX_SPLITS = tl.constexpr(64)
MERGE_CHANNELS = tl.constexpr(64)
PARTIAL_EXTRA = tl.constexpr(4)
"""A split's unnormalised output is followed by its maximum, its sum and two floats of padding."""
NO_SCORE = tl.constexpr(-1e30)
"""Below any score, but finite, so that differences are."""

_LOG2_E = tl.constexpr(1.4426950408889634)


@kernel
def _rows_of_program(kv_heads: tl.tensor, group: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """Its task and KV head. For each row, its token in the task, its head, and if that exists."""
    block_heads = tl.minimum(group, BLOCK_ROWS)
    group_programs = tl.cdiv(group, block_heads)
    task = tl.program_id(0) // (kv_heads * group_programs)
    kv_head = tl.program_id(0) // group_programs % kv_heads
    first_member = tl.program_id(0) % group_programs * block_heads

    rows = tl.arange(0, BLOCK_ROWS)
    members = first_member + rows % block_heads
    heads = kv_head * group + tl.minimum(members, group - 1)
    return task, kv_head, rows // block_heads, heads, members < group


@kernel
def _read_task(tasks: tl.tensor, task: tl.tensor) -> tl.tensor:
    at = tasks + TASK_FIELDS * task
    return (
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
    )


@kernel
def _first_visible(positions: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """The first key that a query sees."""
    return tl.maximum(positions + 1 - window, positions // chunk * chunk)


@kernel
def _blocks_of_split(
    first_key: tl.tensor,
    last_key: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """A range of blocks. They are fixed by position, so a row's sums ignore the other rows."""
    first = first_key // BLOCK_KEYS
    end = last_key // BLOCK_KEYS + 1
    per_split = tl.cdiv(end - first, splits)
    first += split * per_split
    return first, tl.minimum(end, first + per_split)


@kernel
def slots_of(pages: tl.tensor, positions: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Where the keys at these positions are stored."""
    stored = positions.to(tl.uint32)
    page = tl.load(pages + stored // PAGE_SIZE)
    return (page * PAGE_SIZE + (stored % PAGE_SIZE).to(tl.int32)).to(tl.int64)


@kernel
def load_channels(starts: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`SIZE` channels from each pointer, filled up with zeros."""
    channels = tl.arange(0, BLOCK)[None, :]
    if SIZE == BLOCK:
        block = tl.load(starts[:, None] + channels)
    else:
        block = tl.load(starts[:, None] + channels, channels < SIZE, 0.0)
    return block


@kernel
def masked(scores: tl.tensor, keys: tl.tensor, firsts: tl.tensor, lasts: tl.tensor) -> tl.tensor:
    """Each row sees the keys from its first position to its last."""
    visible = (keys[None, :] >= firsts[:, None]) & (keys[None, :] <= lasts[:, None])
    return tl.where(visible, scores, -float("inf"))


@kernel
def online_softmax(
    scores: tl.tensor, scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tensor:
    """A block's weights, the factor for what was summed before, and the new maximum and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * _LOG2_E))
    rescale = tl.exp2(row_max - new_max)
    weights = tl.exp2(scores * (scale * _LOG2_E) - new_max[:, None])
    return weights, rescale[:, None], new_max, row_sum * rescale + tl.sum(weights, 1)


@kernel
def _store_partial(
    partials: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    SIZE: tl.constexpr = total.shape[1]
    starts = partials + indices * (SIZE + PARTIAL_EXTRA)
    tl.store(starts[:, None] + tl.arange(0, SIZE)[None, :], total, mask[:, None])
    tl.store(starts + SIZE, row_max, mask)
    tl.store(starts + SIZE + 1, row_sum, mask)


@kernel
def attend(
    out: tl.tensor,
    partials: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    last_keys: tl.tensor,
    chosen: tl.tensor,
    top_k: Varying,
    tasks: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    window: Varying,
    chunk: Varying,
    kv_heads: Varying,
    group: Varying,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    SPARSE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    SPLIT_KV: tl.constexpr,
) -> None:
    """Writes to `out`, or with several splits to `partials`. `group` heads share a KV head.

    A `LATENT` key is its own value, followed by the rest of its channels. A `SPARSE` task is one
    token, whose context is its row of `chosen`, and whose position counts in that.
    """
    REST_SIZE: tl.constexpr = HEAD_SIZE - VALUE_SIZE
    task, kv_head, tokens, heads, head_exists = _rows_of_program(kv_heads, group, BLOCK_ROWS)
    first_row, token_count, first_position, page_start, split, splits = _read_task(tasks, task)
    if token_count == 0:
        return

    row_mask = head_exists & (tokens < token_count)
    tokens = tl.minimum(tokens, token_count - 1)  # spare rows repeat the last token
    rows = (first_row + tokens).to(tl.int64)
    query_starts = q + rows * q_stride + heads * HEAD_SIZE
    queries = load_channels(query_starts, VALUE_SIZE, BLOCK_VALUE)
    if REST_SIZE:
        query_rests = load_channels(query_starts + VALUE_SIZE, REST_SIZE, BLOCK_REST)

    positions = first_position + tokens
    last_position = first_position + token_count - 1
    first_keys = _first_visible(positions, window, chunk)
    seen_by_all = _first_visible(last_position, window, chunk)
    row_lasts = tl.load(last_keys + rows) if BIDIRECTIONAL else positions
    last_key = tl.max(row_lasts) if BIDIRECTIONAL else last_position
    first_block, end_block = _blocks_of_split(
        _first_visible(first_position, window, chunk), last_key, split, splits, BLOCK_KEYS
    )

    # The softmax is in base 2, and starts from the sink: one key whose value is zero.
    row_max = tl.where(split == 0, tl.maximum(tl.load(sinks + heads) * _LOG2_E, NO_SCORE), NO_SCORE)
    row_sum = tl.full((BLOCK_ROWS,), 1.0, tl.float32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_VALUE), tl.float32)
    slot_heads = kv_heads if LATENT else 2 * kv_heads
    for block in range(first_block, end_block):
        start = block * BLOCK_KEYS
        key_positions = start + tl.arange(0, BLOCK_KEYS)
        stored = tl.minimum(key_positions, last_key)  # slots past the last hold anything
        stored = tl.load(chosen + first_row.to(tl.int64) * top_k + stored) if SPARSE else stored
        slots = slots_of(pages + page_start, stored, PAGE_SIZE)
        key_starts = cache + (slots * slot_heads + kv_head) * HEAD_SIZE

        keys = load_channels(key_starts, VALUE_SIZE, BLOCK_VALUE)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if REST_SIZE:
            key_rests = load_channels(key_starts + VALUE_SIZE, REST_SIZE, BLOCK_REST)
            scores = tl.dot(query_rests, tl.trans(key_rests), scores, input_precision="ieee")
        if soft_cap > 0:
            scores = tanh(scores * (scale / soft_cap)) * (soft_cap / scale)
        if (start < seen_by_all) | (start + BLOCK_KEYS - 1 > first_position):
            scores = masked(scores, key_positions, first_keys, row_lasts)
        weights, rescale, row_max, row_sum = online_softmax(scores, scale, row_max, row_sum)

        values = keys
        if not LATENT:
            values = load_channels(key_starts + kv_heads * HEAD_SIZE, VALUE_SIZE, BLOCK_VALUE)
        total = tl.dot(weights.to(values.dtype), values, total * rescale, input_precision="ieee")

    if SPLIT_KV and splits > 1:
        task_tokens = task * (1 if SPARSE else tl.maximum(BLOCK_ROWS // group, 1)) + tokens
        _store_partial(
            partials, task_tokens * kv_heads * group + heads, row_mask, total, row_max, row_sum
        )
    else:
        channels = tl.arange(0, BLOCK_VALUE)[None, :]
        results = out + (rows * kv_heads * group + heads)[:, None] * VALUE_SIZE + channels
        tl.store(results, total / row_sum[:, None], row_mask[:, None] & (channels < VALUE_SIZE))


@kernel
def merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    merges: tl.tensor,
    tokens_per_task: Varying,
    VALUE_SIZE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """The second pass of split-KV: a program combines some channels of one token and head."""
    fields = merges + MERGE_FIELDS * tl.program_id(0)
    splits = tl.load(fields + 3)
    if splits == 0:
        return
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    channels = tl.program_id(2) * MERGE_CHANNELS + tl.arange(0, MERGE_CHANNELS)

    used = tl.arange(0, MAX_SPLITS) < splits
    tasks = tl.load(fields + 2) + tl.arange(0, MAX_SPLITS)
    indices = (tasks * tokens_per_task + tl.load(fields + 1)) * heads + head
    partial = partials + indices * (BLOCK_VALUE + PARTIAL_EXTRA)
    maxima = tl.load(partial + BLOCK_VALUE, used, NO_SCORE)
    sums = tl.load(partial + BLOCK_VALUE + 1, used, 0.0)
    totals = tl.load(partial[:, None] + channels[None, :], used[:, None], 0.0)
    rescale = tl.exp2(maxima - tl.max(maxima))
    result = tl.sum(totals * rescale[:, None], 0) / tl.sum(sums * rescale)

    row = tl.load(fields).to(tl.int64)
    tl.store(out + (row * heads + head) * VALUE_SIZE + channels, result, channels < VALUE_SIZE)
