"""Paged attention on one fused kernel, which serves prompts, chunks and decoding alike."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm.backend.accelerator import Sender

_CAUSAL, _BAND = 3, 4
_MASK_SIZE = 2048  # both modes take this fixed mask, whatever the lengths


def supports(spec: AttentionSpec) -> bool:
    size = spec.head_size
    return (
        size % 16 == 0
        and size <= 256
        and spec.heads <= 64 * spec.kv_heads
        and spec.kv_heads * size <= 65535
    )


class Plan(NamedTuple):
    slots: Tensor
    page_table: Tensor
    query_ends: list[int]
    context_lengths: list[int]


class PagedAttention:
    """A layer's cache is its keys and its values, each `[pages, page_size, kv_heads, head_size]`."""

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender) -> None:
        self._target, self._spec, self._send = target, spec, send
        self._mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8).triu(1).to(target.device)
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        shape = (2, pages, self._spec.page_size, self._spec.kv_heads, self._spec.head_size)
        return [
            torch.zeros(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in self._spec.windows
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        """Each padding row becomes a sequence of one token, in page 0."""
        padding = range(layout.tokens + 1, len(layout.slots) + 1)
        table = layout.page_table(bucket.tokens, *bucket.variant) if bucket else layout.page_table()
        slots, pages = self._send(layout.slots, table, persistent=bucket is not None)
        ends, lengths = layout.query_starts[1:].tolist(), layout.context_lengths.tolist()
        return Plan(slots, pages, ends + list(padding), lengths + [1] * len(padding))

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec, (keys, values), window = self._spec, cache, self._spec.windows[layer]
        q, k, v = (x.contiguous().view(len(x), -1, spec.head_size) for x in (q, k, v))
        torch_npu.npu_scatter_pa_kv_cache(k, v, keys, values, plan.slots, cache_mode="Norm")
        # pre_tokens counts the keys before the query's own.
        mode = (
            {"sparse_mode": _BAND, "pre_tokens": window - 1, "next_tokens": 0}
            if window
            else {"sparse_mode": _CAUSAL}
        )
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
            **mode,
        )
        return out.view(len(q), -1), cache
