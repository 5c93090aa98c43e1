"""Paged attention, with a running softmax over blocks of keys that are fixed by position.

The cache holds tokens in strips of `WIDTH`; a page is one strip or several. For each KV head a
strip has its keys as one panel, `[head_size, WIDTH]`, then its values as panels of channels, each
`[WIDTH, WIDTH]`. Both products therefore run on the same tile as the projections.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, lane, strided
from xllm_cpu.jit.tiles import product
from xllm_cpu.jit.vectors import exp, load, load_part, max_of, maximum, splat, store, store_part, sum_of
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import reserve

_BLOCK = 256  # keys between two updates of the softmax
_QUERIES_PER_TASK = 48  # tokens times the query heads of a KV head
_SCORES = _BLOCK + WIDTH  # a row of scores, then its running maximum and sum
_PEAK, _MASS = _BLOCK, _BLOCK + 1

# The plan's columns. A task takes `_SPAN` consecutive tokens; the span of all but the first is 0.
_SLOT, _POSITION, _FIRST_PAGE, _SPAN = range(4)


def _write(arguments: Any, start: int, stop: int, head: int, thread: int) -> None:
    cache, head_stride, k, v, plan, size = arguments[0]
    for row in range(start, stop):
        strip, token = divmod(at(plan, row)[_SLOT], WIDTH)
        keys = at(cache, strip) + head * head_stride
        key, values = keys + lane(keys, token), keys + (size + token) * WIDTH
        new_key, new_value = at(k, row) + head * size, at(v, row) + head * size
        for i in range(size):
            key[i * WIDTH] = new_key[i]
            values[i // WIDTH * WIDTH * WIDTH + lane(values, i % WIDTH)] = new_value[i]


@function
def _strip(cache: Pointer, pages: Pointer, page_size: int, position: int) -> Pointer:
    page, offset = divmod(position, page_size)
    return at(cache, (pages[page] * page_size + offset) // WIDTH)


@function
def _soften(scores: Pointer, keys: int, first: int, end: int, cap: float, mixed: Pointer, width: int) -> None:
    """Turn one query's scores into weights, zero outside `first:end`, and rescale what it has mixed so far."""
    if cap:
        for i in range(0, keys, WIDTH):
            store(scores + i, cap - 2.0 * cap / (exp(load(scores + i) * (2.0 / cap)) + 1.0))
    for i in range(min(first, keys)):
        scores[i] = -math.inf
    for i in range(max(end, 0), keys):
        scores[i] = -math.inf
    peaks, mass = splat(scores[_PEAK]), splat(0.0)
    for i in range(0, keys, WIDTH):
        peaks = maximum(load(scores + i), peaks)
    peak = max_of(peaks)
    for i in range(0, keys, WIDTH):
        weights = exp(load(scores + i) - peak)
        store(scores + i, weights)
        mass = mass + weights
    if peak != scores[_PEAK]:
        decay = exp(splat(scores[_PEAK] - peak))
        for i in range(0, width, WIDTH):
            store(mixed + i, load(mixed + i) * decay)
        scores[_PEAK], scores[_MASS] = peak, scores[_MASS] * max_of(decay)
    scores[_MASS] += sum_of(mass)


def _attend(arguments: Any, row: int, stop: int, head: int, thread: int) -> None:
    out, q, cache, head_stride, plan, pages, scratch, page_size, group, size, scale, window, cap = arguments[0]
    task = at(plan, row)
    rows, position, end = task[_SPAN] * group, task[_POSITION], task[_POSITION] + task[_SPAN]
    if rows == 0:
        return
    cache, pages, panels = cache + head * head_stride, pages + task[_FIRST_PAGE], (size + WIDTH - 1) // WIDTH
    scores = strided(at(scratch, thread), _SCORES)
    queries = strided(at(scores, rows), panels * WIDTH)
    mixed = at(queries, rows)
    for r in range(rows):
        query = at(q, row + r // group) + (head * group + r % group) * size
        for i in range(0, size, WIDTH):
            store(at(queries, r) + i, load_part(query + i, size - i) * scale)
            store(at(mixed, r) + i, 0.0)
        at(scores, r)[_PEAK], at(scores, r)[_MASS] = -3e38, 0.0

    for block in range(max(position + 1 - window, 0) // _BLOCK * _BLOCK, end, _BLOCK):
        keys = min(_BLOCK, end - block)
        for i in range(0, keys, WIDTH):
            strip = _strip(cache, pages, page_size, block + i)
            product(scores + i, queries, rows, strip, 1, size, 0, False, strip + size * WIDTH)
        for r in range(rows):
            visible, padded = position + r // group + 1 - block, (keys + WIDTH - 1) // WIDTH * WIDTH
            _soften(at(scores, r), padded, visible - window, visible, cap, at(mixed, r), size)
        for i in range(0, keys, WIDTH):
            values = strided(_strip(cache, pages, page_size, block + i) + size * WIDTH, WIDTH * WIDTH)
            ahead = _strip(cache, pages, page_size, min(block + _BLOCK + i, end - 1))
            product(mixed, scores + i, rows, values, panels, min(WIDTH, keys - i), 0, True, ahead)

    for r in range(rows):
        target = at(out, row + r // group) + (head * group + r % group) * size
        for i in range(0, size, WIDTH):
            store_part(target + i, load(at(mixed, r) + i) / at(scores, r)[_MASS], size - i)


class Plan(NamedTuple):
    rows: NDArray[np.int32]
    pages: NDArray[np.int32]


class PagedAttention:
    def __init__(self, launch: Launcher, spec: AttentionSpec, dtype: torch.dtype) -> None:
        self._launch, self._spec, self._dtype = launch, spec, dtype
        self._group = spec.heads // spec.kv_heads
        self._span = max(_QUERIES_PER_TASK // self._group, 1)
        padded = -(-spec.head_size // WIDTH) * WIDTH
        self._head_stride = (spec.head_size + padded) * WIDTH
        self._scratch = torch.empty(
            launch.threads, self._span * self._group * (_SCORES + 2 * padded), dtype=torch.float32
        )
        self._buffers: dict[Bucket, Plan] = {}
        # An odd number of heads from strip to strip spreads a layer's strips over the sets of the CPU's caches.
        self._strip_stride = (spec.layers * spec.kv_heads | 1) * self._head_stride
        self.bytes_per_page = spec.page_size // WIDTH * self._strip_stride * dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        """A strip's layers lie together, so that what is resident is what is in use, to one huge page."""
        strips = reserve(pages * self.bytes_per_page).view(self._dtype).view(-1, self._strip_stride)
        return [strips[:, layer * self._spec.kv_heads * self._head_stride :] for layer in range(self._spec.layers)]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        if bucket is None:
            plan = Plan(np.empty((layout.tokens, 4), np.int32), layout.pages)
        else:
            plan = self._buffers.get(bucket) or self._add_buffers(bucket)
            plan.pages[: len(layout.pages)] = layout.pages
        live, lengths = layout.tokens, np.diff(layout.query_starts)
        done = np.arange(live) - np.repeat(layout.query_starts[:-1], lengths)
        rows = plan.rows[:live]
        rows[:, _SLOT], rows[:, _POSITION] = layout.slots[:live], layout.positions[:live]
        rows[:, _FIRST_PAGE] = np.repeat(layout.page_starts[:-1], lengths)
        rows[:, _SPAN] = np.minimum(np.repeat(lengths, lengths) - done, self._span) * (done % self._span == 0)
        return plan

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
        spec, out = self._spec, torch.empty(q.shape, dtype=torch.float32)
        written = cache, self._head_stride, k, v, plan.rows, spec.head_size
        self._launch(_write, *written, rows=len(q), rows_per_task=WIDTH, columns=spec.kv_heads)
        data = out, q, cache, self._head_stride, *plan, self._scratch
        shape = spec.page_size, self._group, spec.head_size
        scoring = float(spec.scale), spec.windows[layer] or spec.max_context, float(spec.soft_cap or 0)
        self._launch(_attend, *data, *shape, *scoring, rows=len(q), columns=spec.kv_heads)
        return out, cache

    def _add_buffers(self, bucket: Bucket) -> Plan:
        most_pages = bucket.tokens * -(-self._spec.max_context // self._spec.page_size)
        pages = reserve(4 * most_pages, huge=False).numpy().view(np.int32)
        self._buffers[bucket] = Plan(np.empty((bucket.tokens, 4), np.int32), pages)
        return self._buffers[bucket]
