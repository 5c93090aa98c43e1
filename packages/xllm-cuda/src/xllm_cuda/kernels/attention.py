"""Paged attention with a running softmax. A program takes one tile, one KV head and one split of the keys."""

import triton.language as tl

from xllm_cuda.kernels import kernel


@kernel
def attend(
    out: tl.tensor,
    partial: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tiles + 4 * tile + 1)
    if count == 0:
        return
    first_row, position = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 2)
    pages += tl.load(tiles + 4 * tile + 3)

    # The tile's rows are its tokens times the query heads that share this KV head.
    tokens, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    rows, channels = (first_row + tokens).to(tl.int64), tl.arange(0, CHANNELS)[None, :]
    inside, columns = (
        (tokens < count)[:, None] & (channels < SIZE),
        heads[:, None] * SIZE + channels,
    )
    queries = tl.load(q + rows[:, None] * q_stride + columns, inside, 0.0)

    start, end = 0 * position, position + count
    if WINDOW:
        start = tl.maximum(position + 1 - WINDOW, 0)
    if SPLITS > 1:
        share = tl.cdiv(end - start, SPLITS * KEYS) * KEYS
        start += split * share
        end = tl.minimum(end, start + share)

    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, CHANNELS), tl.float32)
    for block in range(start, end, KEYS):
        keys = block + tl.arange(0, KEYS)
        slots = tl.load(pages + keys // PAGE, keys < end, 0).to(tl.int64) * PAGE + keys % PAGE
        stored = cache + (slots[:, None] * 2 * (HEADS // GROUP) + kv_head) * SIZE + channels
        present = (keys < end)[:, None] & (channels < SIZE)
        scores = (
            tl.dot(queries, tl.trans(tl.load(stored, present, 0.0)), input_precision="ieee") * scale
        )
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        age = (position + tokens)[:, None] - keys[None, :]
        visible = (age >= 0) & (keys < end)[None, :]
        if WINDOW:
            visible &= age < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        values = tl.load(stored + (HEADS // GROUP) * SIZE, present, 0.0)
        mixed = tl.dot(
            weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee"
        )
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)

    if SPLITS > 1:  # the tile is one token
        part = partial + ((tile * HEADS + heads) * SPLITS + split) * (CHANNELS + 4)
        tl.store(part[:, None] + channels, mixed, (tokens < count)[:, None])
        tl.store(part + CHANNELS, peak, tokens < count)
        tl.store(part + CHANNELS + 1, mass, tokens < count)
    else:
        tl.store(out + rows[:, None] * HEADS * SIZE + columns, mixed / mass[:, None], inside)


@kernel
def merge(
    out: tl.tensor,
    partial: tl.tensor,
    tiles: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Combine the splits of one token and head."""
    tile, head, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, CHANNELS)
    if tl.load(tiles + 4 * tile + 1) == 0:
        return
    parts = partial + ((tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS)) * (CHANNELS + 4)
    peaks = tl.load(parts + CHANNELS)
    decays = tl.exp(peaks - tl.max(peaks))
    mixed = tl.sum(tl.load(parts[:, None] + channels[None, :]) * decays[:, None], 0)
    row = tl.load(tiles + 4 * tile).to(tl.int64)
    result = mixed / tl.sum(tl.load(parts + CHANNELS + 1) * decays)
    tl.store(out + (row * HEADS + head) * SIZE + channels, result, channels < SIZE)
