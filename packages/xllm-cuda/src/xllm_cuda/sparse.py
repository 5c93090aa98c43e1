"""Sparse attention: an indexer's launches, and paged attention over the keys that it chose."""

from typing import Any

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target, ceil_div, power_above
from xllm.backend.accelerator import Sender
from xllm_cuda.attention import PagedAttention, Plan
from xllm_cuda.gpu import Gpu
from xllm_cuda.kernels import MIN_DOT_SIZE, indexer

_SCORES_BYTES = 256 << 20  # a step with more rows than fit takes them in turns
_ROW_MULTIPLE = 16  # of a turn, which keeps every turn's pointers aligned
_SELECT_BLOCK = 2048


class PagedSparseAttention(PagedAttention):
    """A layer's cache is its latent vectors, and `[slots, head_size]` for its indexer's keys."""

    def __init__(self, gpu: Gpu, target: Target, spec: AttentionSpec, send: Sender) -> None:
        assert spec.indexer is not None
        super().__init__(gpu, target, spec, send)
        self._indexer = spec.indexer
        self._full_grid = gpu.full_grid
        row_bytes = spec.max_context * torch.int32.itemsize
        self._rows_per_turn = ceil_div(_SCORES_BYTES, row_bytes * _ROW_MULTIPLE) * _ROW_MULTIPLE
        self._block_keys = 32 if target.dtype == torch.float32 else 128

    def allocate(self, pages: int) -> list[Any]:
        spec = self.spec
        latents = super().allocate(pages)
        shape = (pages * spec.page_size, self._indexer.head_size)
        index_keys = [latents[0].new_empty(shape) for _ in spec.indexer_layers]
        return spec.paired_caches(latents, index_keys)

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        page_starts = np.zeros_like(layout.positions)  # padding has position 0, and reads no page
        page_starts[: layout.tokens] = layout.page_starts[:-1].repeat(np.diff(layout.query_starts))
        tokens = np.stack([layout.positions, page_starts], axis=1)

        among_chosen = evolve(layout, positions=layout.positions.clip(max=self._indexer.top_k - 1))
        return self.plan_for(np.ones(layout.sequences, np.bool_), among_chosen, bucket, tokens)

    def choose(
        self, layer: int, q: Tensor, k: Tensor, weights: Tensor, cache: Any, plan: Plan
    ) -> tuple[Tensor, Any]:
        _, index_keys = cache
        index_keys[plan.slots] = k

        chosen = plan.slots.new_empty(len(q), self._indexer.top_k)
        scores = chosen.new_empty(min(len(q), self._rows_per_turn), self.spec.max_context)
        for start in range(0, len(q), self._rows_per_turn):
            rows = slice(start, start + self._rows_per_turn)
            common = {
                "scores": scores,
                "scores_stride": scores.stride(0),
                "tokens": plan.tokens[rows],
                "top_k": self._indexer.top_k,
            }
            self._score(q[rows], weights[rows], index_keys, plan.pages, common)
            indexer.select[len(q[rows]),](
                chosen=chosen[rows], **common, BLOCK=_SELECT_BLOCK, num_warps=16
            )
        return chosen, cache

    def attend(  # type: ignore[override]
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Any, plan: Plan, chosen: Tensor
    ) -> tuple[Tensor, Any]:
        latents, _ = cache
        latents.flatten(1)[plan.slots] = k
        return self._launch(layer, q, latents, plan, None, chosen), cache

    def _score(
        self, q: Tensor, weights: Tensor, index_keys: Tensor, pages: Tensor, common: dict[str, Any]
    ) -> None:
        spec = self._indexer
        indexer.score[len(q), ceil_div(2 * self._full_grid, len(q))](
            q=q,
            q_stride=q.stride(0),
            weights=weights,
            weights_stride=weights.stride(0),
            cache=index_keys,
            pages=pages,
            **common,
            HEADS=spec.heads,
            HEAD_SIZE=spec.head_size,
            PAGE_SIZE=self.spec.page_size,
            BLOCK_HEADS=power_above(spec.heads, least=MIN_DOT_SIZE),
            BLOCK_SIZE=power_above(spec.head_size, least=MIN_DOT_SIZE),
            BLOCK_KEYS=self._block_keys,
            num_warps=8,
        )

    def _tokens_in(self, tile: object) -> int:
        """No two tokens see the same keys."""
        return 1
