"""Paged attention on Pallas's ragged kernel. Caches and plans are JAX arrays."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention
from jax.sharding import NamedSharding
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, ceil_div
from xllm.backend.accelerator import power_above
from xllm_tpu.bridge import jax_dtype, to_jax, to_torch
from xllm_tpu.cache_write import plan_runs, write_rows
from xllm_tpu.mesh import WHOLE, along, on_each
from xllm_tpu.page_table import Parts, attend_in_parts, check_context, split_table

_LANES = 128
_SUBLANES = 8
_WORD_BYTES = 4
_KEYS_PER_BLOCK = 512
_QUERIES_PER_BLOCK = 32
_ROWS_BY_HEAD = along(1)
_CACHE_BY_HEAD = along(2)


class Plan(NamedTuple):
    """A step's layout as JAX arrays, padded to the bucket's shape."""

    runs: Any
    parts: Parts


class PagedAttention:
    """Ragged paged attention. Each chip of a mesh has its share of the heads.

    A layer's cache is `[pages, page_size, 2 * kv_heads, head_size]`, keys and values in turn. The
    heads' number and size are padded with zeros to what the kernel can tile.
    """

    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, mesh: Any) -> None:
        check_context(spec)
        self._spec = spec
        self._dtype = jax_dtype(dtype)
        self._mesh = mesh

        kv_heads_per_chip = _padded_kv_heads(ceil_div(spec.kv_heads, mesh.size), dtype)
        head_size = ceil_div(spec.head_size, _LANES) * _LANES
        self._page_shape = (spec.page_size, 2 * kv_heads_per_chip * mesh.size, head_size)
        page_bytes = math.prod(self._page_shape) * dtype.itemsize
        self.bytes_per_page = spec.layers * page_bytes // mesh.size

    def allocate(self, pages: int) -> list[Any]:
        shape = (pages, *self._page_shape)
        device = NamedSharding(self._mesh, _CACHE_BY_HEAD) if self._mesh.size > 1 else None
        return [jnp.zeros(shape, self._dtype, device=device) for _ in range(self._spec.layers)]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        parts = split_table(layout, *bucket.variant) if bucket else split_table(layout)
        on_device: Plan = jax.device_put(Plan(plan_runs(layout, self._spec.page_size), parts))
        return on_device

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Any, plan: Plan
    ) -> tuple[Tensor, Any]:
        window = self._spec.windows[layer]
        out, cache = _store_and_attend(
            self._spec, window, self._mesh, to_jax(q), to_jax(k), to_jax(v), cache, plan
        )
        return to_torch(out), cache


def _padded_kv_heads(kv_heads: int, dtype: torch.dtype) -> int:
    """The keys and values of one channel must fill 1, 2, 4 or a multiple of 8 words."""
    bytes_per_head = 2 * dtype.itemsize
    words = kv_heads * bytes_per_head // _WORD_BYTES
    words = power_above(words) if words <= _SUBLANES else ceil_div(words, _SUBLANES) * _SUBLANES
    return words * _WORD_BYTES // bytes_per_head


def _pad_heads(x: Any, spec: AttentionSpec, cache: Any, group: int) -> Any:
    """`[rows, width]` as `[rows, kv_heads, group, head_size]`, padded like the cache."""
    x = x.reshape(len(x), spec.kv_heads, -1, spec.head_size)
    padded_shape = (len(x), cache.shape[2] // 2, group, cache.shape[3])
    return jnp.pad(x, [(0, full - size) for full, size in zip(padded_shape, x.shape, strict=True)])


def _store(spec: AttentionSpec, mesh: Any, k: Any, v: Any, cache: Any, runs: Any) -> Any:
    keys = _pad_heads(k, spec, cache, group=1)
    values = _pad_heads(v, spec, cache, group=1)
    interleaved = jnp.concatenate([keys, values], axis=2).reshape(len(k), *cache.shape[2:])
    kernel = on_each(write_rows, mesh, (WHOLE, _ROWS_BY_HEAD, _CACHE_BY_HEAD), _CACHE_BY_HEAD)
    return kernel(runs, interleaved, cache)


@partial(jax.jit, static_argnames=("spec", "window", "mesh"), donate_argnames="cache")
def _store_and_attend(
    spec: AttentionSpec,
    window: int | None,
    mesh: Any,
    q: Any,
    k: Any,
    v: Any,
    cache: Any,
    plan: Plan,
) -> tuple[Any, Any]:
    cache = _store(spec, mesh, k, v, cache, plan.runs)

    rows = len(q)
    padded_head_size = cache.shape[3]
    group = spec.heads // spec.kv_heads
    # In float32 the kernel's blocks of heads tile only for an even group.
    padded_group = group + group % 2 if q.dtype == jnp.float32 else group
    queries = _pad_heads(q, spec, cache, padded_group).reshape(rows, -1, padded_head_size)

    table_width = plan.parts.page_table.shape[-1]
    kernel = partial(
        ragged_paged_attention,
        sm_scale=spec.scale,
        sliding_window=window,
        soft_cap=spec.soft_cap,
        num_kv_pages_per_block=min(_KEYS_PER_BLOCK // spec.page_size, table_width),
        num_queries_per_block=min(_QUERIES_PER_BLOCK, rows),
        vmem_limit_bytes=pltpu.get_tpu_info().vmem_capacity_bytes,
    )
    inputs = (_ROWS_BY_HEAD, _CACHE_BY_HEAD, WHOLE)
    attend = on_each(partial(attend_in_parts, kernel), mesh, inputs, _ROWS_BY_HEAD)
    out = attend(queries, cache, plan.parts).reshape(rows, -1, padded_group, padded_head_size)
    return out[:, : spec.kv_heads, :group, : spec.head_size].reshape(rows, -1), cache
