"""Paged attention on one fused kernel, which serves prefill and decode alike."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm.backend.accelerator import Sender

_CAUSAL_MODE = 3
_BAND_MODE = 4
_MASK_SIZE = 2048  # both modes take this fixed mask, whatever the lengths

_MAX_HEAD_SIZE = 256
_MAX_QUERY_HEADS_PER_KV_HEAD = 64
_MAX_KV_WIDTH = 65535


def supports(spec: AttentionSpec) -> bool:
    return (
        spec.head_size % 16 == 0
        and spec.head_size <= _MAX_HEAD_SIZE
        and spec.heads <= _MAX_QUERY_HEADS_PER_KV_HEAD * spec.kv_heads
        and spec.kv_heads * spec.head_size <= _MAX_KV_WIDTH
    )


class Plan(NamedTuple):
    """A step's layout as the kernel takes it, with the lengths on the host."""

    slots: Tensor
    page_table: Tensor
    query_ends: list[int]
    context_lengths: list[int]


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

    def allocate(self, pages: int) -> list[Tensor]:
        spec = self._spec
        shape = (2, pages, spec.page_size, spec.kv_heads, spec.head_size)
        return [
            torch.zeros(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in range(spec.layers)
        ]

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
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec = self._spec
        q, k, v = (x.contiguous().view(len(x), -1, spec.head_size) for x in (q, k, v))
        keys, values = cache
        torch_npu.npu_scatter_pa_kv_cache(k, v, keys, values, plan.slots, cache_mode="Norm")

        out, _ = torch_npu.npu_fused_infer_attention_score(
            q,
            keys.flatten(2),
            values.flatten(2),
            atten_mask=self._mask,
            actual_seq_lengths=plan.query_ends,
            actual_seq_lengths_kv=plan.context_lengths,
            block_table=plan.page_table,
            block_size=spec.page_size,
            num_heads=spec.heads,
            num_key_value_heads=spec.kv_heads,
            scale=spec.scale,
            input_layout="TND",
            **_mask_options(spec.windows[layer]),
        )
        return out.view(len(q), -1), cache


def _mask_options(window: int | None) -> dict[str, int]:
    if not window:
        return {"sparse_mode": _CAUSAL_MODE}
    # pre_tokens counts the keys before the query's own.
    return {"sparse_mode": _BAND_MODE, "pre_tokens": window - 1, "next_tokens": 0}
