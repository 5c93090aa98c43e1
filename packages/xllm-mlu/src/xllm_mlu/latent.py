"""Latent attention (MLA) on the decode kernel, which reads values from the keys' cache."""

from typing import NamedTuple

import numpy as np
import torch
import torch_mlu_ops
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm.backend.accelerator import Sender
from xllm_mlu.attention import MAX_QUERY_HEADS_PER_KV_HEAD, decode

_DEEPSEEK_SIZES = (512, 576)  # no source shows the kernel with others


class Plan(NamedTuple):
    """A step's layout, with each row as a sequence of its own."""

    slots: Tensor
    page_table: Tensor
    context_lengths: Tensor
    longest_context: int


class LatentAttention:
    """A layer's cache is one `[pages, 1, page_size, head_size]`.

    Prompts run on the decode kernel too, since the prefill kernel needs a copy of the values.
    """

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender) -> None:
        self._target = target
        self._spec = spec
        self._send = send
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    @staticmethod
    def supports(spec: AttentionSpec) -> bool:
        return (
            (spec.latent_size, spec.head_size) == _DEEPSEEK_SIZES
            and spec.kv_heads == 1
            and spec.heads <= MAX_QUERY_HEADS_PER_KV_HEAD
        )

    def allocate(self, pages: int) -> list[Tensor]:
        shape = (pages, 1, self._spec.page_size, self._spec.head_size)
        return [
            torch.zeros(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in range(self._spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        """A graph only decodes. Its padding rows have position 0, and read page 0."""
        lengths = layout.positions + 1
        if bucket:
            table = layout.page_table(bucket.tokens, *bucket.variant)
            slots, page_table, on_device = self._send(layout.slots, table, lengths, persistent=True)
            return Plan(slots, page_table, on_device, table.shape[1] * self._spec.page_size)

        sequences = np.arange(layout.sequences, dtype=np.int32).repeat(np.diff(layout.query_starts))
        slots, page_table, on_device, table_rows = self._send(
            layout.slots, layout.page_table(), lengths, sequences
        )
        return Plan(slots, page_table.index_select(0, table_rows), on_device, int(lengths.max()))

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec = self._spec
        torch_mlu_ops.reshape_paged_cache(k[:, None], None, cache, None, plan.slots)

        out = q.new_empty(len(q), spec.heads, spec.value_size)
        queries = q.view(len(q), spec.heads, -1)
        decode(spec, layer, out, queries, cache, None, plan, head_size_v=spec.value_size)
        return out.flatten(1), cache
