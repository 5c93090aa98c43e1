"""The op of paged attention, which plans steps and launches the kernels."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from attrs import evolve
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, ceil_div
from xllm_cpu.kernels.attention.cache import write_cache
from xllm_cpu.kernels.attention.flash import (
    Scoring,
    Scratch,
    attend,
    merge_partials,
    scratch_sizes,
)
from xllm_cpu.kernels.attention.plan import BLOCK, COLUMNS, Layout, Plan, Sizes, fill_plan
from xllm_cpu.kernels.attention.softmax import HEADER
from xllm_cpu.kernels.attention.storage import Storage
from xllm_cpu.launcher import ALL_ROWS, Argument, Kernel, Launcher
from xllm_cpu.memory import per_thread, reserve

# A span's queries are its tokens times the query heads of a KV head.
_LEAST_SPAN_QUERIES = 24
_MOST_SPAN_QUERIES = 96
_SPANS_PER_SHARE = 2
_TASKS_PER_THREAD = 8
_PARTIALS_BYTES = 64 << 20  # spans whose partial results do not fit are not split


class PagedAttention:
    """One cache group's attention, with its KV cache's layout and its graphs' plans."""

    _write: Kernel = staticmethod(write_cache)

    def __init__(self, launch: Launcher, spec: AttentionSpec, dtype: torch.dtype) -> None:
        self._launch = launch
        self._spec = spec
        self.storage = Storage(launch, spec, dtype, self._write)
        self._graph_plans: dict[Bucket, Plan] = {}
        self.bytes_per_page = self.storage.bytes_per_page
        self.needs_calibration = not self.storage.dtype.is_floating_point

        self._groups = self._head_groups()
        self._queries_per_token = spec.heads // self._groups
        tasks = _TASKS_PER_THREAD * launch.threads if launch.threads > 1 else 1
        self._shares = ceil_div(tasks, self._groups)
        self._no_sinks = torch.full((spec.heads,), -torch.inf, dtype=torch.float32)

        most_queries = max(_MOST_SPAN_QUERIES, self._queries_per_token)
        self._scratch = make_scratch(launch.threads, self.storage, most_queries)
        self._partials = _rows_of_floats(_PARTIALS_BYTES, HEADER + self.storage.padded_head)

    def calibration(self) -> AbstractContextManager[object]:
        return self.storage.calibration()

    def allocate(self, pages: int) -> list[Any]:
        return self.storage.allocate(pages)

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        spec = self._spec
        if bucket is None:
            plan = self._empty_plan(layout.tokens, layout.pages)
        else:
            plan = self._graph_plan(bucket)
            plan.pages[: len(layout.pages)] = layout.pages

        arrays = Layout(
            slots=layout.slots,
            positions=layout.positions,
            last_keys=self._last_keys(layout),
            query_starts=layout.query_starts,
            page_starts=layout.page_starts,
            sequences=layout.sequences,
        )
        sizes = Sizes(
            page_size=spec.page_size,
            window=spec.widest_window or spec.max_context,
            queries_per_token=self._queries_per_token,
            longest_span=self._longest_span(layout.tokens),
            shares=self._shares,
            most_partials=len(self._partials) // spec.heads,
        )
        self._launch(fill_plan, plan, arrays, sizes, rows=1)
        return plan

    def plan_for_rows(self, layout: BatchLayout, rows: NDArray[np.int32]) -> Plan:
        """The other rows are stored as usual, but attend to one key only."""
        positions = np.zeros_like(layout.positions)
        positions[rows] = layout.positions[rows]
        last_keys = np.zeros_like(positions)
        last_keys[rows] = layout.last_visible()[rows]
        return self.plan(evolve(layout, positions=positions, last_keys=last_keys), None)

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
        layer_cache = self.storage.store(layer, q, k, v, cache, plan)
        return self._run(attend, layer, q, plan, sinks, layer_cache), cache

    def _run(
        self,
        kernel: Kernel,
        layer: int,
        q: Tensor,
        plan: Plan,
        sinks: Tensor | None,
        keys: Argument,
    ) -> Tensor:
        """Launch a kernel like `flash.attend` on its `keys`, and merge what that leaves split."""
        spec = self._spec
        rows = len(q)
        out = torch.empty(rows, spec.heads * spec.value_size, dtype=torch.float32)
        scoring = Scoring(
            heads=spec.heads,
            queries_per_token=self._queries_per_token,
            scale=float(spec.scale),
            window=spec.windows[layer] or spec.max_context,
            is_chunked=int(spec.chunked),
            soft_cap=float(spec.soft_cap or 0),
            sinks=self._no_sinks if sinks is None else sinks,
        )
        self._launch(
            kernel,
            out,
            q,
            keys,
            plan,
            self._shares,
            scoring,
            self._scratch,
            self._partials,
            rows=rows,
            rows_per_task=ALL_ROWS,
            columns=self._groups * self._shares,
        )
        if self._shares > 1:
            self._launch(
                merge_partials,
                out,
                plan.rows,
                scoring,
                spec.value_size,
                self._scratch.floats,
                self._partials,
                rows=rows,
                rows_per_task=64,
                columns=spec.heads,
            )
        return out

    def _head_groups(self) -> int:
        """Into how many groups the query heads fall. A task takes one."""
        return self._spec.kv_heads

    def _last_keys(self, layout: BatchLayout) -> NDArray[np.int32]:
        return layout.last_visible() if self._spec.bidirectional else layout.positions

    def _longest_span(self, tokens: int) -> int:
        """Long spans read keys less often, and short ones keep more threads busy."""
        wanted = tokens * self._queries_per_token // (_SPANS_PER_SHARE * self._shares)
        queries = min(max(wanted, _LEAST_SPAN_QUERIES), _MOST_SPAN_QUERIES)
        return max(queries // self._queries_per_token, 1)

    def _empty_plan(self, tokens: int, pages: NDArray[np.int32]) -> Plan:
        rows = np.empty((tokens, COLUMNS), np.int32)
        return Plan(rows, pages, shares=np.empty((self._shares + 1, 2), np.int32))

    def _graph_plan(self, bucket: Bucket) -> Plan:
        """The buffers that the bucket's graph reads, which are the same on every step."""
        if bucket not in self._graph_plans:
            most_pages = bucket.tokens * ceil_div(self._spec.max_context, self._spec.page_size)
            memory = reserve(most_pages * torch.int32.itemsize, huge_pages=False)
            pages = memory.view(torch.int32).numpy()
            self._graph_plans[bucket] = self._empty_plan(bucket.tokens, pages)
        return self._graph_plans[bucket]


def make_scratch(threads: int, storage: Storage, most_queries: int) -> Scratch:
    floats, operands, integers = scratch_sizes(most_queries, storage.padded_head)
    operand_dtype = torch.float32 if storage.dtype.is_floating_point else torch.int16
    return Scratch(
        floats=per_thread(threads, floats, torch.float32),
        operands=per_thread(threads, operands, operand_dtype),
        integers=per_thread(threads, integers, torch.int64),
        transposed=per_thread(threads, storage.padded_head * BLOCK, storage.dtype),
        most_queries=most_queries,
    )


def _rows_of_floats(size: int, width: int) -> Tensor:
    floats = reserve(size, huge_pages=False).view(torch.float32)
    return floats[: len(floats) // width * width].view(-1, width)
