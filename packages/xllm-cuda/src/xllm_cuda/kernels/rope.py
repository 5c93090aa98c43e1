"""The rotary embedding and the write to the KV cache: either alone, or both in one pass."""

import triton.language as tl
from torch import Tensor

from xllm.backend.accelerator import power_above
from xllm_cuda.kernels import kernel


@kernel
def _halves(
    start: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    angles: tl.tensor,
    HALF: tl.constexpr,
    ROTATE: tl.constexpr,
) -> tl.tensor:
    first, second = (
        tl.load(start + at, inside).to(tl.float32),
        tl.load(start + at + HALF, inside).to(tl.float32),
    )
    if ROTATE:
        cos, sin = tl.load(angles, inside), tl.load(angles + HALF, inside)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@kernel
def _store(
    start: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    tl.store(start + at, first, inside)
    tl.store(start + at + HALF, second, inside)


@kernel
def _rotate_and_store(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATE: tl.constexpr,
    STORE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.broadcast_to(tl.arange(0, BLOCK_HALF)[None, :], (BLOCK_HEADS, BLOCK_HALF))
    at, angles = heads * 2 * HALF + channels, table + channels
    if ROTATE:
        angles += tl.load(positions + row) * 2 * HALF
        queries = (heads < HEADS) & (channels < HALF)
        first, second = _halves(q + row * q_stride, at, queries, angles, HALF, True)
        _store(q + row * q_stride, at, queries, first, second, HALF)
    keys = (heads < KV_HEADS) & (channels < HALF)
    first, second = _halves(k + row * k_stride, at, keys, angles, HALF, ROTATE)
    if STORE:
        slot = cache + tl.load(slots + row).to(tl.int64) * 4 * KV_HEADS * HALF
        _store(slot, at, keys, first, second, HALF)
        first, second = _halves(v + row * v_stride, at, keys, angles, HALF, False)
        _store(slot + 2 * KV_HEADS * HALF, at, keys, first, second, HALF)
    else:
        _store(k + row * k_stride, at, keys, first, second, HALF)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    size: int,
    rope: tuple[Tensor, Tensor] | None,
    store: tuple[Tensor, Tensor, Tensor] | None,
) -> None:
    """`rope` is the table and the positions. `store` is the values, the cache and the slots; without it `k` changes."""
    heads, kv_heads, block = q.shape[1] // size, k.shape[1] // size, 8
    v, cache, slots = store or (k, k, k)
    _rotate_and_store[len(q), -(-(heads if rope else kv_heads) // block)](
        *(q, q.stride(0), k, k.stride(0), v, v.stride(0), *(rope or (k, k)), cache, slots),
        *(
            heads,
            kv_heads,
            size // 2,
            rope is not None,
            store is not None,
            block,
            power_above(size // 2),
        ),
    )


class Rotary:
    def __init__(self, table: Tensor) -> None:
        self.table = table

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        rotate_and_store(q, k, self.table.shape[1], (self.table, positions), None)
        return q, k
