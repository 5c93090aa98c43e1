"""Paged attention in plain torch, one sequence at a time."""

from typing import Any, NamedTuple

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend.attention import AttentionSpec, BatchLayout
from xllm.backend.device import Target
from xllm.backend.graphs import Bucket

_QUERIES_AT_ONCE = 256  # bounds the score matrix
_LARGEST_INT8 = 127
_SCALE_BYTES = torch.float32.itemsize


class Span(NamedTuple):
    """Consecutive rows of one sequence."""

    rows: slice
    context_slots: Tensor
    """Of every token up to the last that a row sees."""
    positions: Tensor
    last_keys: Tensor

    def key_positions(self) -> Tensor:
        return torch.arange(len(self.context_slots), device=self.positions.device)


class Plan(NamedTuple):
    """Where a step's rows are stored, and what each reads."""

    slots: Tensor
    spans: list[Span]


class PagedAttention:
    """The reference's attention.

    A layer's cache is `[slots, 2, kv_heads, head_size]`, and for latent attention has a 1 there.
    In int8, each vector is followed by the bytes of its scale.
    """

    capturable = False  # it plans on the host, which no graph would follow

    def __init__(self, target: Target, spec: AttentionSpec) -> None:
        self.target = target
        self.spec = spec
        self.dtype = torch.int8 if spec.cache_dtype else target.dtype
        self.width = spec.head_size + (_SCALE_BYTES if spec.cache_dtype else 0)
        self.bytes_per_page = spec.page_values // spec.head_size * self.width * self.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        spec = self.spec
        vectors = 1 if spec.latent_size else 2
        shape = (pages * spec.page_size, vectors, spec.kv_heads, self.width)
        return [
            torch.empty(shape, dtype=self.dtype, device=self.target.device)
            for _ in range(spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        page_size = self.spec.page_size
        device = self.target.device
        last_keys = layout.last_visible() if self.spec.bidirectional else layout.positions
        spans = []
        for i in range(layout.sequences):
            pages = torch.tensor(layout.pages[layout.page_starts[i] : layout.page_starts[i + 1]])
            slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten().to(device)

            first_row, end_row = layout.query_starts[i : i + 2].tolist()
            for start in range(first_row, end_row, _QUERIES_AT_ONCE):
                rows = slice(start, min(start + _QUERIES_AT_ONCE, end_row))
                own = torch.tensor(layout.positions[rows]).to(device)
                last = torch.tensor(last_keys[rows]).to(device)
                spans.append(Span(rows, slots[: int(last_keys[rows][-1]) + 1], own, last))
        return Plan(torch.tensor(layout.slots).to(device), spans)

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        plan: Plan,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        self.store(k, v, cache, plan)
        out = q.new_zeros(len(q), self.spec.heads * self.spec.value_size)
        for span in plan.spans:
            visible = self._visible(span, layer)
            out[span.rows] = self.weigh(q[span.rows], self.read(cache, span), visible, sinks)
        return out, cache

    def store(self, k: Tensor, v: Tensor, cache: Tensor, plan: Plan) -> None:
        spec = self.spec
        new = torch.stack([k] if spec.latent_size else [k, v], dim=1)
        new = new.view(*new.shape[:2], spec.kv_heads, spec.head_size)
        cache[plan.slots] = _quantize(new) if spec.cache_dtype else new.to(cache.dtype)

    def read(self, cache: Tensor, span: Span) -> Tensor:
        """The span's context in float32."""
        stored = cache[span.context_slots]
        return _dequantize(stored) if self.spec.cache_dtype else stored.float()

    def weigh(
        self, q: Tensor, context: Tensor, visible: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention of each row over the keys that are `visible` to it."""
        spec = self.spec
        keys = context[:, 0]
        values = context[:, -1, :, : spec.value_size]
        q = q.float().reshape(len(q), spec.kv_heads, -1, spec.head_size)
        scores = torch.einsum("qhgd,khd->hgqk", q, keys) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        scores = scores.masked_fill(~visible, -torch.inf)

        if sinks is not None:
            sink_scores = sinks.view(spec.kv_heads, -1, 1, 1).expand(-1, -1, len(q), 1)
            scores = torch.cat([scores, sink_scores], dim=-1)
        weights = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)

    def _visible(self, span: Span, layer: int) -> Tensor:
        positions = span.key_positions()
        own = span.positions[:, None]
        window = self.spec.windows[layer] or len(positions)
        first = own // window * window if self.spec.chunked else own + 1 - window
        return (positions >= first) & (positions <= span.last_keys[:, None])


class PagedSparseAttention:
    """The reference's sparse attention, which masks the keys that were not chosen.

    A layer's cache is its latent vectors, and its indexer's keys or `None`.
    """

    capturable = False

    def __init__(self, target: Target, spec: AttentionSpec) -> None:
        assert spec.indexer is not None
        self.spec = spec
        self.top_k = spec.indexer.top_k
        self.latent = PagedAttention(target, evolve(spec, indexer=None))
        self.indexer = PagedAttention(target, spec.of_indexer())
        self.bytes_per_page = self.latent.bytes_per_page + self.indexer.bytes_per_page

    def allocate(self, pages: int) -> list[tuple[Tensor, Tensor | None]]:
        return self.spec.paired_caches(self.latent.allocate(pages), self.indexer.allocate(pages))

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        return self.latent.plan(layout, bucket)

    def choose(
        self, layer: int, q: Tensor, k: Tensor, weights: Tensor, cache: Any, plan: Plan
    ) -> tuple[Tensor, Any]:
        _, index_keys = cache
        self.indexer.store(k, k, index_keys, plan)

        chosen = q.new_zeros(len(q), self.top_k, dtype=torch.int32)
        for span in plan.spans:
            keys = self.indexer.read(index_keys, span).flatten(1)
            queries = q[span.rows].float().reshape(len(span.positions), -1, keys.shape[1])
            scores = ((queries @ keys.T).relu() * weights[span.rows, :, None]).sum(1)
            scores = scores.masked_fill(span.key_positions() > span.positions[:, None], -torch.inf)

            best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
            chosen[span.rows, : best.shape[1]] = best.sort(dim=1).values.int()
        return chosen, cache

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Any,
        plan: Plan,
        chosen: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        assert chosen is not None
        latents, _ = cache
        self.latent.store(k, v, latents, plan)

        out = q.new_zeros(len(q), self.spec.heads * self.spec.value_size)
        for span in plan.spans:
            context = self.latent.read(latents, span)
            entries = chosen[span.rows, : len(context)].long()
            is_valid = span.key_positions()[: self.top_k] <= span.positions[:, None]
            positions = entries.where(is_valid, entries[:, :1])
            visible = is_valid.new_zeros(len(entries), len(context)).scatter(1, positions, True)
            out[span.rows] = self.latent.weigh(q[span.rows], context, visible)
        return out, cache


def _quantize(vectors: Tensor) -> Tensor:
    """Each vector as int8, followed by the bytes of its scale."""
    peaks = vectors.float().abs().amax(-1, keepdim=True)
    scales = (peaks / _LARGEST_INT8).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.cat([(vectors / scales).round().to(torch.int8), scales.view(torch.int8)], dim=-1)


def _dequantize(stored: Tensor) -> Tensor:
    scales = stored[..., -_SCALE_BYTES:].flatten().clone().view(torch.float32)
    return stored[..., :-_SCALE_BYTES] * scales.view(*stored.shape[:-1], 1)
