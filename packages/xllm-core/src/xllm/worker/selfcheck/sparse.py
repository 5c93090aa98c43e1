"""What lets the checks of attention take sparse attention too.

Where scores are close, rounding may choose other keys, and the outputs then differ by much. So here
an indexer sees only a few different keys, whose scores lie far apart. All values are small
multiples of a power of two, so that sums are exact in any order and equal keys tie.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, IndexerSpec, SparseAttention
from xllm.backend.cases import CaseData

_KEYS = 5
_QUERIES = 8
_TRIED_QUERIES = 256


def index_inputs(data: CaseData, indexer: IndexerSpec, rows: int) -> Tensor:
    """The indexer's queries, keys and weights, side by side."""
    queries, keys, weights = _far_apart(indexer)
    picked = data.integers(_QUERIES, rows)
    return torch.cat([queries[picked], keys[data.integers(_KEYS, rows)], weights[picked]], dim=1)


@cache
def _far_apart(indexer: IndexerSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Some keys, and the queries and weights under which their scores differ most."""
    generator = torch.Generator().manual_seed(0)

    def quarters(*shape: int) -> Tensor:
        return torch.randint(-7, 8, shape, generator=generator) / 4

    keys = quarters(_KEYS, indexer.head_size)
    keys[:, 0] = 127 / 64  # an int8 cache then holds them exactly
    queries = quarters(_TRIED_QUERIES, indexer.heads, indexer.head_size)
    weights = quarters(_TRIED_QUERIES, indexer.heads)

    scores = ((queries @ keys.T).relu() * weights[..., None]).sum(1)
    least_gaps = scores.sort().values.diff().amin(1)
    best = least_gaps.topk(_QUERIES).indices
    return queries[best].flatten(1), keys, weights[best]


class ChoosingAttention:
    """Sparse attention as plain attention, whose otherwise unused `v` is from `index_inputs`."""

    def __init__(self, attention: SparseAttention, spec: AttentionSpec) -> None:
        assert spec.indexer is not None
        heads, size = spec.indexer.heads, spec.indexer.head_size
        self.bytes_per_page = attention.bytes_per_page
        self._attention = attention
        self._choosing_layers = spec.indexer_layers
        self._widths = [heads * size, size, heads]
        self._chosen: Tensor | None = None

    def allocate(self, pages: int) -> list[Any]:
        return self._attention.allocate(pages)

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Any:
        return self._attention.plan(layout, bucket)

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Any, plan: Any
    ) -> tuple[Tensor, Any]:
        attention = self._attention
        if layer in self._choosing_layers:
            queries, keys, weights = v.split_with_sizes(self._widths, dim=1)
            self._chosen, cache = attention.choose(layer, queries, keys, weights, cache, plan)
        return attention.attend(layer, q, k, k, cache, plan, self._chosen)
