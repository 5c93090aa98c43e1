"""Paged attention: the op. `cache` has the KV layout, `plan` the tasks, and `flash` the kernel."""

import numpy as np
import torch
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, ceil_div
from xllm_cpu.kernels.attention.cache import Cache, write_cache
from xllm_cpu.kernels.attention.flash import SCORE_ROW, Scoring, Scratch, attend
from xllm_cpu.kernels.attention.plan import BLOCK, COLUMNS, Layout, Plan, fill_plan
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import per_thread, reserve

# Queries are tokens times the query heads of a KV head.
_QUERIES_PER_TASK = 48
_QUERIES_PER_CASCADE = 12


class PagedAttention:
    """One cache group's attention, with its KV cache's layout and its graphs' plans."""

    def __init__(self, launch: Launcher, spec: AttentionSpec, dtype: torch.dtype) -> None:
        self._launch = launch
        self._spec = spec
        self._dtype = dtype
        self._graph_plans: dict[Bucket, Plan] = {}

        self._queries_per_token = spec.heads // spec.kv_heads
        self._longest_span = max(_QUERIES_PER_TASK // self._queries_per_token, 1)
        self._longest_cascade = max(_QUERIES_PER_CASCADE // self._queries_per_token, 1)

        padded_head = ceil_div(spec.head_size, WIDTH) * WIDTH
        most_queries = self._longest_span * self._queries_per_token
        floats_per_query = SCORE_ROW + 2 * padded_head
        self._scratch = Scratch(
            floats=per_thread(launch.threads, most_queries * floats_per_query, torch.float32),
            gathered=per_thread(launch.threads, padded_head * BLOCK, dtype),
        )

        # An odd number of heads from strip to strip spreads a layer over the CPU's cache sets.
        # A group of a few layers would waste too much on that.
        heads_per_strip = spec.layers * spec.kv_heads
        if not spec.shares_caches:
            heads_per_strip |= 1
        channels = padded_head if spec.latent_size else spec.head_size + padded_head
        self._head_stride = channels * WIDTH
        self._strip_stride = heads_per_strip * self._head_stride
        self.bytes_per_page = spec.page_size // WIDTH * self._strip_stride * dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        """A strip's layers lie together, so only pages in use are resident, to one huge page."""
        memory = reserve(pages * self.bytes_per_page)
        strips = memory.view(self._dtype).view(-1, self._strip_stride)
        layer_stride = self._spec.kv_heads * self._head_stride
        return [strips[:, layer * layer_stride :] for layer in range(self._spec.layers)]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        if bucket is None:
            plan = Plan(np.empty((layout.tokens, COLUMNS), np.int32), layout.pages)
        else:
            plan = self._graph_plan(bucket)
            plan.pages[: len(layout.pages)] = layout.pages

        arrays = Layout(
            slots=layout.slots,
            positions=layout.positions,
            query_starts=layout.query_starts,
            page_starts=layout.page_starts,
            sequences=layout.sequences,
        )
        page_size = self._spec.page_size
        self._launch(
            fill_plan, plan, arrays, page_size, self._longest_span, self._longest_cascade, rows=1
        )
        return plan

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec = self._spec
        layer_cache = Cache(
            strips=cache,
            head_stride=self._head_stride,
            head_size=spec.head_size,
            page_size=spec.page_size,
            value_size=spec.value_size,
            is_latent=int(bool(spec.latent_size)),
        )
        grid = {"rows": len(q), "columns": spec.kv_heads}
        self._launch(write_cache, layer_cache, k, v, plan.rows, rows_per_task=WIDTH, **grid)

        out = torch.empty(len(q), spec.heads * spec.value_size, dtype=torch.float32)
        scoring = Scoring(
            queries_per_token=self._queries_per_token,
            scale=float(spec.scale),
            window=spec.windows[layer] or spec.max_context,
            soft_cap=float(spec.soft_cap or 0),
        )
        self._launch(attend, out, q, layer_cache, plan, scoring, self._scratch, **grid)
        return out, cache

    def _graph_plan(self, bucket: Bucket) -> Plan:
        """The buffers that the bucket's graph reads, which are the same on every step."""
        if bucket not in self._graph_plans:
            most_pages = bucket.tokens * ceil_div(self._spec.max_context, self._spec.page_size)
            memory = reserve(most_pages * torch.int32.itemsize, huge_pages=False)
            self._graph_plans[bucket] = Plan(
                rows=np.empty((bucket.tokens, COLUMNS), np.int32),
                pages=memory.view(torch.int32).numpy(),
            )
        return self._graph_plans[bucket]
