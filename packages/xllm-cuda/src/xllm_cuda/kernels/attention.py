"""Paged flash attention, with an online softmax and split-KV.

A program takes one tile, one KV head and one split of the keys. A row of the table of tiles has the
tile's first row in the batch, its number of tokens (0 if it is unused), the position of its first
token, and where its sequence's pages start in `pages`.
"""

import triton.language as tl

from xllm_cuda.kernels import kernel

TILE_FIELDS = tl.constexpr(4)
PARTIAL_EXTRA = tl.constexpr(4)
"""A split's unnormalised output is followed by its maximum, its sum and two floats of padding."""


@kernel
def _key_range(
    first_position: tl.tensor,
    token_count: tl.tensor,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """The start and end of this program's split of the keys that a tile can see."""
    start = tl.zeros_like(first_position)
    end = first_position + token_count
    if WINDOW:
        start = tl.maximum(first_position + 1 - WINDOW, 0)
    if SPLITS > 1:
        keys_per_split = tl.cdiv(end - start, SPLITS * BLOCK_KEYS) * BLOCK_KEYS
        start += tl.program_id(2) * keys_per_split
        end = tl.minimum(end, start + keys_per_split)
    return start, end


@kernel
def _cap_and_mask(
    scores: tl.tensor,
    distance: tl.tensor,
    in_range: tl.tensor,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> tl.tensor:
    """The soft cap, then the causal mask and the window. `distance` is from key to query."""
    if SOFT_CAP > 0:  # tanh(x) is 2 * sigmoid(2x) - 1
        scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
    visible = (distance >= 0) & in_range[None, :]
    if WINDOW:
        visible &= distance < WINDOW
    return tl.where(visible, scores, -float("inf"))


@kernel
def attend(
    out: tl.tensor,
    partials: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Writes to `out`, or with several splits to `partials`. `GROUP` heads share a KV head."""
    KV_HEADS: tl.constexpr = HEADS // GROUP
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)

    fields = tiles + TILE_FIELDS * tile
    token_count = tl.load(fields + 1)
    if token_count == 0:
        return
    first_row = tl.load(fields)
    first_position = tl.load(fields + 2)
    pages += tl.load(fields + 3)

    # The block's rows are the tile's tokens times the query heads that share this KV head.
    tokens = tl.arange(0, BLOCK_ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, BLOCK_ROWS) % GROUP
    channels = tl.arange(0, BLOCK_HEAD)[None, :]
    rows = (first_row + tokens).to(tl.int64)[:, None]
    columns = heads[:, None] * HEAD_SIZE + channels
    row_mask = tokens < token_count
    query_mask = row_mask[:, None] & (channels < HEAD_SIZE)
    queries = tl.load(q + rows * q_stride + columns, query_mask, 0.0)

    key_start, key_end = _key_range(first_position, token_count, WINDOW, SPLITS, BLOCK_KEYS)
    row_max = tl.full((BLOCK_ROWS,), -1e30, tl.float32)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    accumulator = tl.zeros((BLOCK_ROWS, BLOCK_HEAD), tl.float32)
    for block_start in range(key_start, key_end, BLOCK_KEYS):
        key_positions = block_start + tl.arange(0, BLOCK_KEYS)
        in_range = key_positions < key_end
        page = tl.load(pages + key_positions // PAGE_SIZE, in_range, 0).to(tl.int64)
        slots = page * PAGE_SIZE + key_positions % PAGE_SIZE
        key_pointers = cache + (slots[:, None] * 2 * KV_HEADS + kv_head) * HEAD_SIZE + channels
        kv_mask = in_range[:, None] & (channels < HEAD_SIZE)

        keys = tl.load(key_pointers, kv_mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distance = (first_position + tokens)[:, None] - key_positions[None, :]
        scores = _cap_and_mask(scores, distance, in_range, WINDOW, SOFT_CAP)

        # Online softmax: what has been summed so far is rescaled to the new maximum.
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp(row_max - new_max)
        weights = tl.exp(scores - new_max[:, None])
        values = tl.load(key_pointers + KV_HEADS * HEAD_SIZE, kv_mask, 0.0)
        accumulator *= rescale[:, None]
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator, input_precision="ieee")
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max

    if SPLITS > 1:  # the tile is one token
        index = (tile * HEADS + heads) * SPLITS + tl.program_id(2)
        partial = partials + index * (BLOCK_HEAD + PARTIAL_EXTRA)
        tl.store(partial[:, None] + channels, accumulator, row_mask[:, None])
        tl.store(partial + BLOCK_HEAD, row_max, row_mask)
        tl.store(partial + BLOCK_HEAD + 1, row_sum, row_mask)
    else:
        result = accumulator / row_sum[:, None]
        tl.store(out + rows * HEADS * HEAD_SIZE + columns, result, query_mask)


@kernel
def merge_splits(
    out: tl.tensor,
    partials: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The second pass of split-KV: a program combines the splits of one token and head."""
    tile = tl.program_id(0)
    head = tl.program_id(1)
    fields = tiles + TILE_FIELDS * tile
    token_count = tl.load(fields + 1)
    if token_count == 0:
        return

    channels = tl.arange(0, BLOCK_HEAD)
    indices = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    splits = partials + indices * (BLOCK_HEAD + PARTIAL_EXTRA)
    maxima = tl.load(splits + BLOCK_HEAD)
    rescale = tl.exp(maxima - tl.max(maxima))
    outputs = tl.load(splits[:, None] + channels[None, :])
    sums = tl.load(splits + BLOCK_HEAD + 1)
    result = tl.sum(outputs * rescale[:, None], 0) / tl.sum(sums * rescale)

    row = tl.load(fields).to(tl.int64)
    tl.store(out + (row * HEADS + head) * HEAD_SIZE + channels, result, channels < HEAD_SIZE)
