"""The op of sparse attention. A layer's cache is its latent vectors and its indexer's keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, ceil_div
from xllm_cpu.kernels.attention import gather, indexer
from xllm_cpu.kernels.attention.cache import write_cache
from xllm_cpu.kernels.attention.paged import PagedAttention, make_scratch
from xllm_cpu.kernels.attention.plan import BLOCK, Plan
from xllm_cpu.kernels.attention.storage import Storage
from xllm_cpu.launcher import Kernel, Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import per_thread, reserve

_SCORED_ROWS_PER_THREAD = 4  # with more rows, whole rows keep the threads busy
_LEAST_SCORED_ROWS = 16  # a lone token is captured among so many
_PARTS_PER_THREAD = 2


class PagedSparseAttention(PagedAttention):
    """Paged attention whose plan takes each token's chosen keys for its context."""

    _write: Kernel = staticmethod(gather.write_tokens)

    def __init__(self, launch: Launcher, spec: AttentionSpec, dtype: torch.dtype) -> None:
        assert spec.indexer is not None
        self._indexer = spec.indexer
        self._blocks = ceil_div(spec.indexer.top_k, BLOCK)
        super().__init__(launch, spec, dtype)
        threads = launch.threads

        gathered_size = 2 * gather.GATHERED_STRIPS * self.storage.keys_size
        self._gathered = per_thread(threads, gathered_size, self.storage.dtype)
        self._page_table = np.zeros(self._blocks, np.int32)

        self.index_storage = Storage(launch, spec.of_indexer(), dtype, write_cache)
        self._index_scratch = make_scratch(threads, self.index_storage, spec.indexer.heads)
        self.bytes_per_page += self.index_storage.bytes_per_page

        score_rows = max(_SCORED_ROWS_PER_THREAD * threads, _LEAST_SCORED_ROWS)
        row_bytes = (ceil_div(spec.max_context, WIDTH) + 1) * WIDTH * torch.float32.itemsize
        scores = reserve(score_rows * row_bytes, huge_pages=False)
        self._scores = scores.view(torch.float32).view(score_rows, -1)

    @contextmanager
    def calibration(self) -> Iterator[None]:
        with self.storage.calibration(), self.index_storage.calibration():
            yield

    def allocate(self, pages: int) -> list[Any]:
        latents = self.storage.allocate(pages)
        return self._spec.paired_caches(latents, self.index_storage.allocate(pages))

    def choose(
        self, layer: int, q: Tensor, k: Tensor, weights: Tensor, cache: Any, plan: Plan
    ) -> tuple[Tensor, Any]:
        _, memory = cache
        own_layer = self._spec.indexer_layers.index(layer)
        index = indexer.Index(
            q=q,
            weights=weights,
            cache=self.index_storage.store(own_layer, q, k, k, memory, plan),
            plan=plan,
            scratch=self._index_scratch,
            heads=self._indexer.heads,
            top_k=self._indexer.top_k,
        )

        rows = len(q)
        threads = self._launch.threads
        in_parts = threads > 1 and rows <= len(self._scores)
        if in_parts:
            parts = _PARTS_PER_THREAD * threads
            self._launch(indexer.score_parts, self._scores, index, parts, rows=rows, columns=parts)

        chosen = torch.empty(rows, self._indexer.top_k, dtype=torch.int32)
        self._launch(indexer.choose, chosen, self._scores, index, in_parts, rows=rows)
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
        memory, _ = cache
        keys = gather.ChosenKeys(
            cache=self.storage.store(layer, q, k, v, memory, plan),
            positions=chosen,
            gathered=self._gathered,
            page_table=self._page_table,
        )
        return self._run(gather.attend_to_chosen, layer, q, plan, None, keys), cache

    def _head_groups(self) -> int:
        """Each gathers the keys anew, so there are only enough to give one token all threads."""
        heads = self._spec.heads
        wanted = min(ceil_div(self._launch.threads, self._blocks), heads)
        return next(groups for groups in range(wanted, heads + 1) if heads % groups == 0)

    def _last_keys(self, layout: BatchLayout) -> NDArray[np.int32]:
        return np.minimum(layout.positions, self._indexer.top_k - 1)

    def _longest_span(self, tokens: int) -> int:
        return 1
