"""Paged attention on one fused kernel, which serves prefill and decode alike."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target, ceil_div, power_above
from xllm.backend.accelerator import Sender

_CAUSAL_MODE = 3
_BAND_MODE = 4
_MASK_SIZE = 2048  # both modes take this fixed mask, whatever the lengths

_MAX_HEAD_SIZE = 256
_MAX_QUERY_HEADS_PER_KV_HEAD = 64
_MAX_KV_WIDTH = 65535
_MAX_HEAD_SIZE_WITH_SINKS = 128

_LATENT_SIZE = 512
_ROPE_SIZE = 64
_MAX_LATENT_HEADS = 128
_MAX_LATENT_QUERIES = 16  # of one sequence


class Plan(NamedTuple):
    """A step's layout as the kernel takes it, with the lengths on the host."""

    slots: Tensor
    page_table: Tensor
    query_ends: list[int]
    context_lengths: list[int]


Cache = tuple[Tensor, Tensor]


class PagedAttention:
    """Paged attention on torch_npu.

    A layer's cache is its keys and its values, each `[pages, page_size, kv_heads, head_size]`.
    """

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender) -> None:
        self._target = target
        self._spec = spec
        self._send = send
        self._mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8).triu(1).to(target.device)
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    @staticmethod
    def supports(target: Target, spec: AttentionSpec) -> bool:
        takes_sinks = target.dtype == torch.bfloat16 and spec.head_size <= _MAX_HEAD_SIZE_WITH_SINKS
        return (
            spec.head_size % 16 == 0
            and spec.head_size <= _MAX_HEAD_SIZE
            and spec.heads <= _MAX_QUERY_HEADS_PER_KV_HEAD * spec.kv_heads
            and spec.kv_heads * spec.head_size <= _MAX_KV_WIDTH
            and (takes_sinks or not spec.sinks)
        )

    def allocate(self, pages: int) -> list[Cache]:
        return self._allocate(pages, self._spec.head_size, self._spec.head_size)

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        """Each padding row becomes a sequence of one token, in page 0."""
        table = layout.page_table(bucket.tokens, *bucket.variant) if bucket else layout.page_table()
        slots, page_table = self._send(layout.slots, table, persistent=bucket is not None)

        padding_ends = list(range(layout.tokens + 1, len(layout.slots) + 1))
        return Plan(
            slots=slots,
            page_table=page_table,
            query_ends=layout.query_starts[1:].tolist() + padding_ends,
            context_lengths=layout.context_lengths.tolist() + [1] * len(padding_ends),
        )

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Cache,
        plan: Plan,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Cache]:
        q, k, v = (x.contiguous().view(len(x), -1, self._spec.head_size) for x in (q, k, v))
        keys, values = cache
        torch_npu.npu_scatter_pa_kv_cache(k, v, keys, values, plan.slots, cache_mode="Norm")

        options = self._mask_options(self._spec.windows[layer])
        if sinks is not None:
            options["learnable_sink"] = sinks.to(q.dtype)
        return self._launch(q, keys, values, plan, options).flatten(1), cache

    def _allocate(self, pages: int, first_size: int, second_size: int) -> list[Cache]:
        def zeros(head_size: int) -> Tensor:
            shape = (pages, self._spec.page_size, self._spec.kv_heads, head_size)
            return torch.zeros(shape, dtype=self._target.dtype, device=self._target.device)

        return [(zeros(first_size), zeros(second_size)) for _ in range(self._spec.layers)]

    def _mask_options(self, window: int | None) -> dict[str, Any]:
        if not window:
            return {"atten_mask": self._mask, "sparse_mode": _CAUSAL_MODE}
        return {
            "atten_mask": self._mask,
            "sparse_mode": _BAND_MODE,
            "pre_tokens": window - 1,  # the keys before the query's own
            "next_tokens": 0,
        }

    def _launch(
        self, q: Tensor, keys: Tensor, values: Tensor, plan: Plan, options: dict[str, Any]
    ) -> Tensor:
        out: Tensor
        out, _ = torch_npu.npu_fused_infer_attention_score_v2(
            q,
            keys.flatten(2),
            values.flatten(2),
            actual_seq_qlen=plan.query_ends,
            actual_seq_kvlen=plan.context_lengths,
            block_table=plan.page_table,
            block_size=self._spec.page_size,
            num_query_heads=q.shape[1],
            num_key_value_heads=self._spec.kv_heads,
            softmax_scale=self._spec.scale,
            input_layout="TND",
            **options,
        )
        return out


class LatentAttention(PagedAttention):
    """Latent attention (MLA) at DeepSeek's sizes, the only ones that the kernel has.

    A layer's cache is the latent vectors, which are both keys and values, and the rotary parts.
    """

    @staticmethod
    def supports(target: Target, spec: AttentionSpec) -> bool:
        return (
            (spec.latent_size, spec.head_size) == (_LATENT_SIZE, _LATENT_SIZE + _ROPE_SIZE)
            and spec.kv_heads == 1
            and spec.heads <= _MAX_LATENT_HEADS
            and not (any(spec.windows) or spec.shares_caches or spec.sinks)
        )

    def allocate(self, pages: int) -> list[Cache]:
        return self._allocate(pages, _LATENT_SIZE, _ROPE_SIZE)

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        """A prompt is cut into pieces that the kernel takes, each a sequence of its own."""
        plan = super().plan(layout, bucket)
        query_lengths = np.diff(layout.query_starts).tolist()
        if max(query_lengths) <= _MAX_LATENT_QUERIES:
            return plan

        pieces = [ceil_div(length, _MAX_LATENT_QUERIES) for length in query_lengths]
        sequences = np.repeat(np.arange(layout.sequences, dtype=np.int32), pieces)
        piece_numbers = np.concatenate([np.arange(1, count + 1) for count in pieces])
        full_ends = layout.query_starts[sequences] + piece_numbers * _MAX_LATENT_QUERIES
        query_ends = np.minimum(full_ends, layout.query_starts[sequences + 1])

        [table_rows] = self._send(sequences)
        return plan._replace(
            page_table=plan.page_table.index_select(0, table_rows),
            query_ends=query_ends.tolist(),
            context_lengths=(layout.positions[query_ends - 1] + 1).tolist(),
        )

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Cache,
        plan: Plan,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Cache]:
        latents, rope_keys = cache
        latent, k_rope = _latent_and_rope(k[:, None])
        torch_npu.npu_scatter_pa_kv_cache(
            latent, k_rope, latents, rope_keys, plan.slots, cache_mode="Norm"
        )

        heads = self._spec.heads
        q = q.view(len(q), heads, -1)
        if padding := power_above(heads) - heads:
            q = functional.pad(q, (0, 0, 0, padding))
        q_latent, q_rope = _latent_and_rope(q)

        only_decodes = len(plan.query_ends) == len(q)  # the kernel then refuses a mask
        options = {} if only_decodes else self._mask_options(None)
        options |= {"query_rope": q_rope, "key_rope": rope_keys.flatten(2)}
        out = self._launch(q_latent, latents, latents, plan, options)
        return out[:, :heads].flatten(1), cache


def _latent_and_rope(heads: Tensor) -> tuple[Tensor, Tensor]:
    return heads[..., :_LATENT_SIZE].contiguous(), heads[..., _LATENT_SIZE:].contiguous()
