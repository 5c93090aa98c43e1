"""RoPE or M-RoPE, and the write to the KV cache: either alone, or both in one pass."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.accelerator import power_above
from xllm_cuda.kernels import Varying, kernel

_BLOCK_HEADS = 8


@kernel
def _load_halves(
    pointers: tl.tensor,
    mask: tl.tensor,
    angles: tl.tensor,
    HALF: tl.constexpr,
    ROTATE: tl.constexpr,
) -> tl.tensor:
    """The two halves of some heads in float32, rotated if asked."""
    first = tl.load(pointers, mask).to(tl.float32)
    second = tl.load(pointers + HALF, mask).to(tl.float32)
    if ROTATE:
        cos = tl.load(angles, mask)
        sin = tl.load(angles + HALF, mask)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@kernel
def _store_halves(
    pointers: tl.tensor, mask: tl.tensor, first: tl.tensor, second: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(pointers, first, mask)
    tl.store(pointers + HALF, second, mask)


@kernel
def _rotate_and_store(
    q: tl.tensor,
    q_stride: tl.tensor,
    k: tl.tensor,
    k_stride: tl.tensor,
    v: tl.tensor,
    v_stride: tl.tensor,
    table: tl.tensor,
    positions: Varying,
    position_stride: Varying,
    axes: tl.tensor,
    axis_stride: Varying,
    cache: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATE: tl.constexpr,
    HAS_AXES: tl.constexpr,
    STORE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A program takes some heads of one row. `HALF` is half of a head's size."""
    HEAD_SIZE: tl.constexpr = 2 * HALF
    KV_WIDTH: tl.constexpr = KV_HEADS * HEAD_SIZE
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.broadcast_to(tl.arange(0, BLOCK_HALF)[None, :], (BLOCK_HEADS, BLOCK_HALF))
    columns = heads * HEAD_SIZE + channels

    angles = table + channels
    if ROTATE:
        positions += row * position_stride
        if HAS_AXES:
            positions += tl.load(axes + channels, channels < HALF, 0) * axis_stride
        angles += tl.load(positions) * HEAD_SIZE
        queries = q + row * q_stride + columns
        query_mask = (heads < HEADS) & (channels < HALF)
        first, second = _load_halves(queries, query_mask, angles, HALF, ROTATE=True)
        _store_halves(queries, query_mask, first, second, HALF)

    keys = k + row * k_stride + columns
    kv_mask = (heads < KV_HEADS) & (channels < HALF)
    first, second = _load_halves(keys, kv_mask, angles, HALF, ROTATE)
    if STORE:
        slot = tl.load(slots + row).to(tl.int64)
        cached_keys = cache + slot * 2 * KV_WIDTH + columns
        _store_halves(cached_keys, kv_mask, first, second, HALF)
        values = v + row * v_stride + columns
        first, second = _load_halves(values, kv_mask, angles, HALF, ROTATE=False)
        _store_halves(cached_keys + KV_WIDTH, kv_mask, first, second, HALF)
    else:
        _store_halves(keys, kv_mask, first, second, HALF)


class Rotation(NamedTuple):
    """RoPE's table of cosines and sines, and each row's position in it."""

    table: Tensor
    positions: Tensor
    axes: Tensor | None = None
    """For M-RoPE, which of `[3, rows]` positions each frequency follows."""


class CacheWrite(NamedTuple):
    """The values that go into the cache with the keys, and each row's slot."""

    v: Tensor
    cache: Tensor
    slots: Tensor


def rotate_and_store(
    q: Tensor, k: Tensor, head_size: int, rotation: Rotation | None, write: CacheWrite | None
) -> None:
    """Rotates `q` in place. The rotated keys go to the cache, or without a `write` back to `k`."""
    heads = q.shape[1] // head_size
    kv_heads = k.shape[1] // head_size
    unused = k  # for the pointers that the kernel does not follow
    table, positions, axes = rotation or Rotation(unused, unused)
    v, cache, slots = write or CacheWrite(unused, unused, unused)

    head_blocks = ceil_div(heads if rotation else kv_heads, _BLOCK_HEADS)
    _rotate_and_store[len(q), head_blocks](
        q=q,
        q_stride=q.stride(0),
        k=k,
        k_stride=k.stride(0),
        v=v,
        v_stride=v.stride(0),
        table=table,
        positions=positions,
        position_stride=positions.stride(-1),
        axes=unused if axes is None else axes,
        axis_stride=positions.stride(0),
        cache=cache,
        slots=slots,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        ROTATE=rotation is not None,
        HAS_AXES=axes is not None,
        STORE=write is not None,
        BLOCK_HEADS=_BLOCK_HEADS,
        BLOCK_HALF=power_above(head_size // 2),
    )


class Rotary:
    """RoPE on its own, in place. With `axes` it is M-RoPE."""

    def __init__(self, table: Tensor, axes: tuple[int, ...] | None = None) -> None:
        self._table = table
        self._axes = None if axes is None else table.new_tensor(axes, dtype=torch.int32)

    def at(self, positions: Tensor) -> Rotation:
        return Rotation(self._table, positions, self._axes)

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        rotate_and_store(q, k, self._table.shape[1], self.at(positions), write=None)
        return q, k
