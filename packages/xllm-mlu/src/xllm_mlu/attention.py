"""Paged attention: one kernel for steps that only decode, and another for all others."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch_mlu_ops
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm.backend.accelerator import Sender

_MAX_HEAD_SIZE = 256
MAX_QUERY_HEADS_PER_KV_HEAD = 128
_UNLIMITED = -1  # a side of the window


class Plan(NamedTuple):
    """A step's layout as the kernels take it."""

    slots: Tensor
    page_table: Tensor
    context_lengths: Tensor
    query_starts: Tensor
    context_starts: Tensor
    longest_query: int
    longest_context: int
    """An upper bound. In a graph, where it is frozen, it is all that the page table can hold."""


class PagedAttention:
    """Paged attention on torch_mlu_ops, whose argument names change between releases.

    A layer's cache is its keys and its values, each `[pages, kv_heads, page_size, head_size]`.
    """

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender) -> None:
        self._target = target
        self._spec = spec
        self._send = send
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    @staticmethod
    def supports(spec: AttentionSpec) -> bool:
        return (
            spec.head_size <= _MAX_HEAD_SIZE
            and spec.heads <= MAX_QUERY_HEADS_PER_KV_HEAD * spec.kv_heads
        )

    def allocate(self, pages: int) -> list[Tensor]:
        spec = self._spec
        shape = (2, pages, spec.kv_heads, spec.page_size, spec.head_size)
        return [
            torch.zeros(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in range(spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        """Each padding row becomes a sequence of one token, in page 0."""
        table = layout.page_table(bucket.tokens, *bucket.variant) if bucket else layout.page_table()
        padding = (0, len(table) - layout.sequences)
        context_lengths = np.pad(layout.context_lengths, padding, constant_values=1)
        query_lengths = np.pad(np.diff(layout.query_starts), padding, constant_values=1)
        table_capacity = table.shape[1] * self._spec.page_size

        slots, page_table, lengths, query_starts, context_starts = self._send(
            layout.slots,
            table,
            context_lengths,
            _starts(query_lengths),
            _starts(context_lengths),
            persistent=bucket is not None,
        )
        return Plan(
            slots=slots,
            page_table=page_table,
            context_lengths=lengths,
            query_starts=query_starts,
            context_starts=context_starts,
            longest_query=int(query_lengths.max()),
            longest_context=table_capacity if bucket else int(context_lengths.max()),
        )

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        q, k, v = (x.view(len(x), -1, self._spec.head_size) for x in (q, k, v))
        key_cache, value_cache = cache
        torch_mlu_ops.reshape_paged_cache(k, v, key_cache, value_cache, plan.slots)

        out = q.new_empty(q.shape)
        if plan.longest_query == 1:
            decode(self._spec, layer, out, q, key_cache, value_cache, plan)
        else:
            self._prefill(layer, out, q, key_cache, value_cache, plan)
        return out.flatten(1), cache

    def _prefill(
        self, layer: int, out: Tensor, q: Tensor, keys: Tensor, values: Tensor, plan: Plan
    ) -> None:
        torch_mlu_ops.flash_attention(
            q,
            keys,
            values,
            out,
            plan.query_starts,
            plan.context_starts,
            None,  # ALiBi slopes
            None,  # a bias
            plan.longest_query,
            plan.longest_context,
            self._spec.scale,
            True,  # causal
            _window_left(self._spec, layer),
            _UNLIMITED,
            torch.float32,  # the type that it computes in
            False,  # whether it returns the log-sum-exp
            plan.page_table,
        )


def decode(
    spec: AttentionSpec,
    layer: int,
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    plan: Any,
    **options: int,
) -> None:
    """Attention for one row of each sequence."""
    torch_mlu_ops.single_query_cached_kv_attn(
        q[:, None],
        keys,
        values,
        out[:, None],
        plan.page_table,
        plan.context_lengths,
        None,  # the keys' quantization scales
        None,  # the values'
        None,  # ALiBi slopes
        plan.longest_context,
        _window_left(spec, layer),
        _UNLIMITED,
        spec.scale,
        **options,
    )


def _window_left(spec: AttentionSpec, layer: int) -> int:
    window = spec.windows[layer]
    return window - 1 if window else _UNLIMITED  # the query's own key does not count


def _starts(lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Where each of these runs starts, and where the last one ends."""
    return np.pad(lengths, (1, 0)).cumsum(dtype=np.int32)
