"""Paged attention in plain torch, one sequence at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend.attention import AttentionSpec, BatchLayout
from xllm.backend.device import Target
from xllm.backend.graphs import Bucket

_QUERIES_AT_ONCE = 256  # bounds the score matrix


class Span(NamedTuple):
    """Consecutive rows of one sequence."""

    rows: slice
    context_slots: Tensor
    """Of every token up to the last row's."""


class Plan(NamedTuple):
    """Where a step's rows are stored, and what each reads."""

    slots: Tensor
    spans: list[Span]


class PagedAttention:
    """The reference's attention.

    A layer's cache is `[slots, 2, kv_heads, head_size]`, and for latent attention has a 1 there.
    """

    capturable = False  # it plans on the host, which no graph would follow

    def __init__(self, target: Target, spec: AttentionSpec) -> None:
        self.target = target
        self.spec = spec
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        spec = self.spec
        vectors = 1 if spec.latent_size else 2
        shape = (pages * spec.page_size, vectors, spec.kv_heads, spec.head_size)
        return [
            torch.empty(shape, dtype=self.target.dtype, device=self.target.device)
            for _ in range(spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        page_size = self.spec.page_size
        device = self.target.device
        spans = []
        for i, length in enumerate(layout.context_lengths.tolist()):
            pages = torch.tensor(layout.pages[layout.page_starts[i] : layout.page_starts[i + 1]])
            slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten().to(device)

            first_row, end_row = layout.query_starts[i : i + 2].tolist()
            for start in range(first_row, end_row, _QUERIES_AT_ONCE):
                stop = min(start + _QUERIES_AT_ONCE, end_row)
                later_rows = end_row - stop
                spans.append(Span(slice(start, stop), slots[: length - later_rows]))
        return Plan(torch.tensor(layout.slots, device=device), spans)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec = self.spec
        new = torch.stack([k] if spec.latent_size else [k, v], dim=1)
        cache[plan.slots] = new.view(-1, *cache.shape[1:]).to(cache.dtype)

        out = q.new_zeros(len(q), spec.heads * spec.value_size)
        for span in plan.spans:
            context = cache[span.context_slots].float()
            keys = context[:, 0]
            values = context[:, -1, :, : spec.value_size]
            out[span.rows] = self._causal(q[span.rows].float(), keys, values, spec.windows[layer])
        return out, cache

    def _causal(self, q: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        spec = self.spec
        q = q.reshape(len(q), spec.kv_heads, -1, spec.head_size)
        scores = torch.einsum("qhgd,khd->hgqk", q, keys) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)

        positions = torch.arange(len(keys), device=q.device)
        distance = positions[-len(q) :, None] - positions
        hidden = (distance < 0) | (distance >= (window or len(keys)))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
