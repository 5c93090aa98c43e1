"""Paged attention on Pallas's ragged kernel. Caches and plans are JAX arrays."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket
from xllm.backend.accelerator import power_above
from xllm_tpu.bridge import jax_dtype, to_jax, to_torch
from xllm_tpu.mesh import on_each, sharding

_LANES = 128
_KEYS_PER_BLOCK, _QUERIES_PER_BLOCK = 512, 32


class Plan(NamedTuple):
    slots: Any
    context_lengths: Any
    page_table: Any
    query_starts: Any
    sequences: Any


class PagedAttention:
    """A layer's cache is `[pages, page_size, 2 * kv_heads, head_size]`, keys and values in turn.

    The kernel wants heads of a multiple of 128, and 1, 2, 4 or a multiple of 8 words for the heads
    of one channel, so both are padded with zeros. Each chip of a mesh has its share of the heads.
    """

    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, mesh: Any) -> None:
        words = -(-spec.kv_heads // mesh.size) * dtype.itemsize // 2
        kv_heads = (power_above(words) if words <= 8 else -(-words // 8) * 8) * 2 // dtype.itemsize
        self._spec, self._dtype, self._mesh = spec, jax_dtype(dtype), mesh
        self._page = spec.page_size, 2 * kv_heads * mesh.size, -(-spec.head_size // _LANES) * _LANES
        self.bytes_per_page = spec.layers * int(np.prod(self._page)) * dtype.itemsize // mesh.size

    def allocate(self, pages: int) -> list[Any]:
        place = sharding(self._mesh, 2) if self._mesh.size > 1 else None
        return [
            jnp.zeros((pages, *self._page), self._dtype, device=place) for _ in self._spec.windows
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        table = layout.page_table(*bucket.variant) if bucket else layout.page_table()
        unused = (0, len(table) - layout.sequences)
        lengths, starts = (
            np.pad(layout.context_lengths, unused),
            np.pad(layout.query_starts, unused, "edge"),
        )
        plan: Plan = jax.device_put(
            Plan(layout.slots, lengths, table, starts, np.array([layout.sequences], np.int32))
        )
        return plan

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Any, plan: Plan
    ) -> tuple[Tensor, Any]:
        out, cache = _attend(
            self._spec, self._spec.windows[layer], self._mesh, *map(to_jax, (q, k, v)), cache, plan
        )
        return to_torch(out), cache


@partial(jax.jit, static_argnames=("spec", "window", "mesh"), donate_argnames="cache")
def _attend(
    spec: AttentionSpec,
    window: int | None,
    mesh: Any,
    q: Any,
    k: Any,
    v: Any,
    cache: Any,
    plan: Plan,
) -> tuple[Any, Any]:
    rows, (_, page_size, pairs, size) = len(q), cache.shape

    def padded(x: Any, per_kv_head: int) -> Any:
        x = x.reshape(rows, spec.kv_heads, -1, spec.head_size)
        return jnp.pad(
            x,
            [
                (0, full - n)
                for full, n in zip((rows, pairs // 2, per_kv_head, size), x.shape, strict=True)
            ],
        )

    group = spec.heads // spec.kv_heads
    padded_group = (
        group + group % 2 if q.dtype == jnp.float32 else group
    )  # or its blocks of heads would not tile
    new = jnp.concatenate([padded(k, 1), padded(v, 1)], axis=2).reshape(rows, pairs, size)
    cache = cache.at[plan.slots // page_size, plan.slots % page_size].set(new)
    if mesh.size > 1:
        cache = jax.lax.with_sharding_constraint(cache, sharding(mesh, 2))
    kernel = partial(
        ragged_paged_attention,
        sm_scale=spec.scale,
        sliding_window=window,
        soft_cap=spec.soft_cap,
        num_kv_pages_per_block=min(_KEYS_PER_BLOCK // page_size, plan.page_table.shape[1]),
        num_queries_per_block=min(_QUERIES_PER_BLOCK, rows),
    )
    queries = padded(q, padded_group).reshape(rows, -1, size)
    out = on_each(kernel, mesh, (1, 2, *[None] * 4), 1)(queries, cache, *plan[1:])
    out = out.reshape(rows, -1, padded_group, size)[
        :, : spec.kv_heads, :group, : spec.head_size
    ].reshape(rows, -1)
    return jnp.where(
        jnp.arange(rows)[:, None] < plan.query_starts[-1], out, 0
    ), cache  # it skips padding rows
