"""Packed attention on Pallas's flash attention, which tells sequences apart by segment ids."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.flash_attention import BlockSizes, SegmentIds, flash_attention
from torch import Tensor

from xllm.backend import ceil_div, power_above
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm_tpu.bridge import to_jax, to_torch
from xllm_tpu.mesh import WHOLE, along, on_each

_LANES = 128
_MOST_BLOCK_ROWS = 512
_BY_HEAD = along(1)


def supports(spec: PackedAttentionSpec, bias: Tensor | None) -> bool:
    """The kernel would take a window or a bias only as a whole matrix of scores."""
    return spec.head_size <= _LANES and spec.window is None and bias is None


class PackedAttention:
    """One program for each number of queries, keys and sequences. Chips share out the heads."""

    def __init__(self, spec: PackedAttentionSpec, mesh: Any) -> None:
        self._spec = spec
        self._mesh = mesh

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, first_query: int = 0
    ) -> Tensor:
        arrays = map(to_jax, (q, k, v, starts))
        return to_torch(_attend(self._spec, self._mesh, *arrays, first_query))


def _block_rows(rows: int) -> int:
    return min(power_above(rows, least=_LANES), _MOST_BLOCK_ROWS)


def _by_head(x: Any, spec: PackedAttentionSpec, chips: int) -> Any:
    """`[1, heads, rows, head_size]`, padded to whole blocks and to as many heads for each chip."""
    rows = len(x)
    heads = x.reshape(rows, -1, spec.head_size).swapaxes(0, 1)
    heads = heads.repeat(spec.heads // len(heads), axis=0)

    block = _block_rows(rows)
    more_heads = ceil_div(spec.heads, chips) * chips - spec.heads
    more_rows = ceil_div(rows, block) * block - rows
    return jnp.pad(heads, [(0, more_heads), (0, more_rows), (0, 0)])[None]


@partial(jax.jit, static_argnames=("spec", "mesh"))
def _attend(
    spec: PackedAttentionSpec, mesh: Any, q: Any, k: Any, v: Any, starts: Any, first_query: Any
) -> Any:
    queries, keys, values = (_by_head(x, spec, mesh.size) for x in (q, k, v))
    query_rows = first_query + jnp.arange(queries.shape[2])
    key_rows = jnp.arange(keys.shape[2])
    segments = SegmentIds(  # the padding counts as one more sequence
        q=jnp.searchsorted(starts, query_rows, side="right")[None],
        kv=jnp.searchsorted(starts, key_rows, side="right")[None],
    )

    key_block = _block_rows(len(k))
    blocks = BlockSizes(
        block_q=_block_rows(len(q)), block_k_major=key_block, block_k=key_block, block_b=1
    )
    kernel = partial(flash_attention, sm_scale=spec.scale, block_sizes=blocks)
    attend = on_each(kernel, mesh, (_BY_HEAD, _BY_HEAD, _BY_HEAD, None, WHOLE), _BY_HEAD)
    [out] = attend(queries, keys, values, None, segments)

    out = jnp.where(query_rows[:, None] < starts[-1], out, 0)
    return out[: spec.heads, : len(q)].swapaxes(0, 1).reshape(q.shape)
