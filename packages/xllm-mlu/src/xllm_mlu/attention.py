"""Paged attention: one kernel for steps that only decode, and another for all others."""

from typing import NamedTuple

import numpy as np
import torch
import torch_mlu_ops
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm.backend.accelerator import Sender


class Plan(NamedTuple):
    slots: Tensor
    page_table: Tensor
    context_lengths: Tensor
    query_starts: Tensor
    context_starts: Tensor
    longest_query: int
    longest_context: int
    """An upper bound. In a graph, where it is frozen, it is all that the page table can hold."""


class PagedAttention:
    """A layer's cache is its keys and its values, each `[pages, kv_heads, page_size, head_size]`."""

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender) -> None:
        self._target, self._spec, self._send = target, spec, send
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        shape = (2, pages, self._spec.kv_heads, self._spec.page_size, self._spec.head_size)
        return [
            torch.zeros(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in self._spec.windows
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        """Each padding row becomes a sequence of one token, in page 0."""
        table = layout.page_table(bucket.tokens, *bucket.variant) if bucket else layout.page_table()
        lengths = np.pad(
            layout.context_lengths, (0, len(table) - layout.sequences), constant_values=1
        )
        queries = np.pad(
            np.diff(layout.query_starts), (0, len(table) - layout.sequences), constant_values=1
        )
        starts = (np.pad(each, (1, 0)).cumsum(dtype=np.int32) for each in (queries, lengths))
        slots, pages, contexts, *sums = self._send(
            layout.slots, table, lengths, *starts, persistent=bucket is not None
        )
        longest = table.shape[1] * self._spec.page_size if bucket else int(lengths.max())
        return Plan(slots, pages, contexts, sums[0], sums[1], int(queries.max()), longest)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec, (keys, values), before = self._spec, cache, (self._spec.windows[layer] or 0) - 1
        q, k, v = (x.view(len(x), -1, spec.head_size) for x in (q, k, v))
        out = q.new_empty(q.shape)
        torch_mlu_ops.reshape_paged_cache(k, v, keys, values, plan.slots)
        if plan.longest_query == 1:
            torch_mlu_ops.single_query_cached_kv_attn(
                *(
                    q[:, None],
                    keys,
                    values,
                    out[:, None],
                    plan.page_table,
                    plan.context_lengths,
                    None,
                    None,
                    None,
                ),
                *(plan.longest_context, before, -1, spec.scale),
            )
        else:
            torch_mlu_ops.flash_attention(
                *(q, keys, values, out, plan.query_starts, plan.context_starts, None, None),
                *(
                    plan.longest_query,
                    plan.longest_context,
                    spec.scale,
                    True,
                    before,
                    -1,
                    torch.float32,
                    False,
                ),
                plan.page_table,
            )
        return out.flatten(1), cache
