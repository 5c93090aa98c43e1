"""Paged attention: the op. `cache` has the KV layout, `plan` the tasks, and `flash` the kernel."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from attrs import evolve
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, ceil_div
from xllm_cpu.kernels.attention import cache as kv
from xllm_cpu.kernels.attention.flash import (
    Scoring,
    Scratch,
    attend,
    merge_partials,
    scratch_sizes,
)
from xllm_cpu.kernels.attention.plan import BLOCK, COLUMNS, Layout, Plan, Sizes, fill_plan
from xllm_cpu.kernels.attention.softmax import HEADER
from xllm_cpu.launcher import ALL_ROWS, Launcher
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH
from xllm_cpu.memory import per_thread, reserve

# A span's queries are its tokens times the query heads of a KV head.
_LEAST_SPAN_QUERIES = 24
_MOST_SPAN_QUERIES = 96
_SPANS_PER_SHARE = 2
_TASKS_PER_THREAD = 8
_PARTIALS_BYTES = 64 << 20  # spans whose partial results do not fit are not split


class PagedAttention:
    """One cache group's attention, with its KV cache's layout and its graphs' plans."""

    def __init__(self, launch: Launcher, spec: AttentionSpec, dtype: torch.dtype) -> None:
        self._launch = launch
        self._spec = spec
        self._dtype = _cache_dtype(spec, dtype)
        self._graph_plans: dict[Bucket, Plan] = {}
        self._is_calibrating = False

        self._queries_per_token = spec.heads // spec.kv_heads
        tasks = _TASKS_PER_THREAD * launch.threads if launch.threads > 1 else 1
        self._shares = ceil_div(tasks, spec.kv_heads)
        self._no_sinks = torch.full((spec.heads,), -torch.inf, dtype=torch.float32)

        padded_head = ceil_div(spec.head_size, WIDTH) * WIDTH
        self._scratch = self._make_scratch(padded_head)
        self._partials = _rows_of_floats(_PARTIALS_BYTES, HEADER + padded_head)
        scale_rows = spec.kv_heads * kv.SCALE_ROWS
        self._channel_scales = np.ones((spec.layers, scale_rows, padded_head), np.float32)

        token_scale = 0 if self._dtype.is_floating_point else 4 // self._dtype.itemsize
        self._keys_size = (padded_head + token_scale) * WIDTH
        self._runs_per_layer = spec.kv_heads * (1 if spec.latent_size else 2)
        self._strip_size = spec.layers * self._runs_per_layer * self._keys_size
        self.bytes_per_page = spec.page_size // WIDTH * self._strip_size * self._dtype.itemsize

    @property
    def needs_calibration(self) -> bool:
        return not self._dtype.is_floating_point

    @contextmanager
    def calibration(self) -> Iterator[None]:
        """Meanwhile each layer takes its channels' scales from the keys and values that it gets."""
        self._is_calibrating = True
        try:
            yield
        finally:
            self._is_calibrating = False

    def allocate(self, pages: int) -> list[Tensor]:
        """The layers' keys and values lie between each other, so each gets the whole memory."""
        memory = reserve(pages * self.bytes_per_page)
        return [memory.view(self._dtype).view(-1, self._strip_size)] * self._spec.layers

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
            last_keys=layout.last_visible() if spec.bidirectional else layout.positions,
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
        spec = self._spec
        rows = len(q)
        if self._is_calibrating:
            self._calibrate(layer, q, k, k if spec.latent_size else v)
        self.store(layer, k, v, cache, plan)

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
            attend,
            out,
            q,
            self._layer_cache(layer, cache),
            plan,
            self._shares,
            scoring,
            self._scratch,
            self._partials,
            rows=rows,
            rows_per_task=ALL_ROWS,
            columns=spec.kv_heads * self._shares,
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
        return out, cache

    def store(self, layer: int, k: Tensor, v: Tensor, cache: Tensor, plan: Plan) -> Tensor:
        self._launch(
            kv.write_cache,
            self._layer_cache(layer, cache),
            k,
            v,
            plan.rows,
            rows=len(k),
            rows_per_task=WIDTH,
            columns=self._spec.kv_heads,
        )
        return cache

    def _layer_cache(self, layer: int, cache: Tensor) -> kv.Cache:
        return kv.Cache(
            memory=cache,
            strips=len(cache),
            keys_size=self._keys_size,
            key_run=layer * self._runs_per_layer,
            has_values=int(not self._spec.latent_size),
            channel_scales=self._channel_scales[layer],
            head_size=self._spec.head_size,
            value_size=self._spec.value_size,
            page_size=self._spec.page_size,
        )

    def _calibrate(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        spec = self._spec
        by_head = self._channel_scales[layer].reshape(spec.kv_heads, kv.SCALE_ROWS, -1)
        rows = by_head[:, :, : spec.head_size].swapaxes(0, 1)
        key_sizes = _typical_sizes(k, spec.kv_heads)
        if spec.cache_dtype and not spec.latent_size:
            # As in SmoothQuant: the channels that weigh most in a score get the most of 8 bits.
            by_query = _typical_sizes(q, spec.heads).reshape(spec.kv_heads, -1, spec.head_size)
            query_sizes = np.sqrt(np.square(by_query).mean(axis=1))
            key_sizes = np.sqrt(key_sizes / query_sizes)

        rows[kv.KEY_SCALES] = key_sizes
        rows[kv.VALUE_SCALES] = _typical_sizes(v, spec.kv_heads)
        rows[kv.KEY_INVERSES] = 1 / rows[kv.KEY_SCALES]
        rows[kv.VALUE_INVERSES] = 1 / rows[kv.VALUE_SCALES]

    def _longest_span(self, tokens: int) -> int:
        """Long spans read keys less often, and short ones keep more threads busy."""
        wanted = tokens * self._queries_per_token // (_SPANS_PER_SHARE * self._shares)
        queries = min(max(wanted, _LEAST_SPAN_QUERIES), _MOST_SPAN_QUERIES)
        return max(queries // self._queries_per_token, 1)

    def _make_scratch(self, padded_head: int) -> Scratch:
        threads = self._launch.threads
        most_queries = max(_MOST_SPAN_QUERIES, self._queries_per_token)
        floats, operands, integers = scratch_sizes(most_queries, padded_head)
        operand_dtype = torch.float32 if self._dtype.is_floating_point else torch.int16
        return Scratch(
            floats=per_thread(threads, floats, torch.float32),
            operands=per_thread(threads, operands, operand_dtype),
            integers=per_thread(threads, integers, torch.int64),
            transposed=per_thread(threads, padded_head * BLOCK, self._dtype),
            most_queries=most_queries,
        )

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


def _cache_dtype(spec: AttentionSpec, dtype: torch.dtype) -> torch.dtype:
    """16-bit floats are stored as integers where the CPU multiplies those faster."""
    if spec.cache_dtype:
        return torch.int8
    return torch.int16 if PAIR_PRODUCT and dtype.itemsize == 2 else dtype


def _rows_of_floats(size: int, width: int) -> Tensor:
    floats = reserve(size, huge_pages=False).view(torch.float32)
    return floats[: len(floats) // width * width].view(-1, width)


def _typical_sizes(x: Tensor, heads: int) -> NDArray[np.float64]:
    """Each channel's root mean square. One that is dead or broken gets its head's largest, or 1."""
    squares = np.square(x.numpy().reshape(len(x), heads, -1), dtype=np.float64)
    sizes = np.sqrt(squares.mean(axis=0))
    is_usable = np.isfinite(sizes) & (sizes > kv.LEAST_SCALE)
    largest = sizes.max(axis=1, keepdims=True, where=is_usable, initial=0)
    return np.where(is_usable, sizes, np.where(largest > 0, largest, 1))
