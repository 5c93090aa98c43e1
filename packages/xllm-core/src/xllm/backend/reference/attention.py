"""Paged attention in plain torch, one sequence at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend.attention import AttentionSpec, BatchLayout
from xllm.backend.device import Target
from xllm.backend.graphs import Bucket

_QUERIES_AT_ONCE = 256  # bounds the score matrix


class Span(NamedTuple):
    rows: slice
    context_slots: Tensor
    """Of every token up to the last row's."""


class Plan(NamedTuple):
    slots: Tensor
    spans: list[Span]


class PagedAttention:
    """A layer's cache is `[slots, 2, kv_heads, head_size]`."""

    capturable = False  # it plans on the host, which no graph would follow

    def __init__(self, target: Target, spec: AttentionSpec) -> None:
        self.target, self.spec = target, spec
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        shape = (pages * self.spec.page_size, 2, self.spec.kv_heads, self.spec.head_size)
        return [
            torch.empty(shape, dtype=self.target.dtype, device=self.target.device)
            for _ in self.spec.windows
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        size, device = self.spec.page_size, self.target.device
        spans = []
        for i, length in enumerate(layout.context_lengths.tolist()):
            pages = torch.tensor(layout.pages[layout.page_starts[i] : layout.page_starts[i + 1]])
            slots = (pages[:, None] * size + torch.arange(size)).flatten().to(device)
            first, end = layout.query_starts[i : i + 2].tolist()
            for start in range(first, end, _QUERIES_AT_ONCE):
                stop = min(start + _QUERIES_AT_ONCE, end)
                spans.append(Span(slice(start, stop), slots[: length - (end - stop)]))
        return Plan(torch.tensor(layout.slots, device=device), spans)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        cache[plan.slots] = torch.stack([k, v], dim=1).view(-1, *cache.shape[1:]).to(cache.dtype)
        out = torch.zeros_like(q)
        for span in plan.spans:
            keys, values = cache[span.context_slots].float().unbind(1)
            out[span.rows] = self._causal(
                q[span.rows].float(), keys, values, self.spec.windows[layer]
            )
        return out, cache

    def _causal(self, q: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        spec = self.spec
        q = q.reshape(len(q), spec.kv_heads, -1, spec.head_size)
        scores = torch.einsum("qhgd,khd->hgqk", q, keys) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        positions = torch.arange(len(keys), device=q.device)
        age = positions[-len(q) :, None] - positions
        scores = scores.masked_fill((age < 0) | (age >= (window or len(keys))), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1)
