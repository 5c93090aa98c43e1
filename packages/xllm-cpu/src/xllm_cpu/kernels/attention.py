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
from xllm_cpu.jit.tiles import STREAMS, product
from xllm_cpu.jit.vectors import (
    copy,
    exp,
    load,
    load_part,
    max_of,
    maximum,
    splat,
    store,
    store_part,
    sum_of,
)
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import reserve

_BLOCK = 256  # keys between two updates of the softmax
_QUERIES_PER_TASK = 48  # tokens times the query heads of a KV head
_SHARED_QUERIES_PER_TASK = 12  # the same, of sequences with a common prefix
_GATHER_ABOVE = 12  # queries; for more it pays to copy a block's values into one piece
_SCORES = _BLOCK + WIDTH  # a row of scores, then its running maximum and sum
_PEAK, _MASS = _BLOCK, _BLOCK + 1

# The plan's columns. A task takes `_SPAN` consecutive tokens; the span of all but the first is 0.
_COLUMNS = _SLOT, _POSITION, _FIRST_PAGE, _SPAN, _FOLLOWED = range(5)


def _plan(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    (
        plan,
        pages,
        slots,
        positions,
        query_starts,
        page_starts,
        sequences,
        page_size,
        longest,
        sharers,
    ) = arguments[0]
    task = plan
    for sequence in range(sequences):
        for row in range(query_starts[sequence], query_starts[sequence + 1]):
            own = at(plan, row)
            own[_SLOT], own[_POSITION], own[_FIRST_PAGE], own[_SPAN] = (
                slots[row],
                positions[row],
                page_starts[sequence],
                0,
            )
            own[_FOLLOWED] = int(row + 1 < query_starts[sequences])
            most = longest if own[_FIRST_PAGE] == task[_FIRST_PAGE] else sharers
            if task[_SPAN] >= most or not _reads_alike(task, own, pages, page_size, 0):
                task = own
            task[_SPAN] += 1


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
def _soften(
    scores: Pointer, keys: int, first: int, end: int, cap: float, mixed: Pointer, width: int
) -> None:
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


@function
def _mix(
    mixed: Pointer, scores: Pointer, rows: int, source: Any, keys: int, size: int, ahead: Any
) -> None:
    """Add a block's values, weighted, while the keys that come next are fetched."""
    cache, pages, page_size, block, gathered = source
    later_pages, later, later_end = ahead
    panels = (size + WIDTH - 1) // WIDTH
    for i in range(0, keys, WIDTH):
        values = strided(_strip(cache, pages, page_size, block + i) + size * WIDTH, WIDTH * WIDTH)
        fetch = strided(
            _strip(cache, later_pages, page_size, min(later + i, later_end - 1)),
            size * WIDTH // STREAMS,
        )
        if rows <= _GATHER_ABOVE:
            product(
                mixed,
                scores + i,
                rows,
                values,
                (panels, WIDTH, min(WIDTH, keys - i), 0),
                True,
                fetch,
            )
            continue
        for panel in range(panels):
            for token in range(WIDTH):
                copy(at(gathered, panel) + (i + token) * WIDTH, at(values, panel) + token * WIDTH)
    if rows > _GATHER_ABOVE:
        product(mixed, scores, rows, gathered, (panels, WIDTH, keys, 0), True, gathered)


@function
def _reads_alike(one: Pointer, other: Pointer, pages: Pointer, page_size: int, block: int) -> bool:
    """Sequences that share a page have all before it in common too."""
    if one[_FIRST_PAGE] == other[_FIRST_PAGE]:
        return True
    last = block + _BLOCK - 1
    whole = min(one[_POSITION], other[_POSITION]) >= last
    return bool(
        whole
        and pages[one[_FIRST_PAGE] + last // page_size]
        == pages[other[_FIRST_PAGE] + last // page_size]
    )


def _attend(arguments: Any, row: int, stop: int, head: int, thread: int) -> None:
    out, q, cache, head_stride, plan, pages, scratch, gathered = arguments[0][:8]
    page_size, group, size, scale, window, cap = arguments[0][8:]
    plan = at(plan, row)
    span, cache, padded = (
        plan[_SPAN],
        cache + head * head_stride,
        (size + WIDTH - 1) // WIDTH * WIDTH,
    )
    if span == 0:
        return
    scores, gathered = (
        strided(at(scratch, thread), _SCORES),
        strided(at(gathered, thread), _BLOCK * WIDTH),
    )
    queries = strided(at(scores, span * group), padded)
    mixed, earliest, latest = at(queries, span * group), plan[_POSITION], plan[_POSITION]
    for token in range(span):
        earliest, latest = (
            min(earliest, at(plan, token)[_POSITION]),
            max(latest, at(plan, token)[_POSITION]),
        )
        for r in range(token * group, (token + 1) * group):
            query = at(q, row + token) + ((head - token) * group + r) * size
            for i in range(0, size, WIDTH):
                store(at(queries, r) + i, load_part(query + i, size - i) * scale)
                store(at(mixed, r) + i, 0.0)
            at(scores, r)[_PEAK], at(scores, r)[_MASS] = -3e38, 0.0

    for block in range(max(earliest + 1 - window, 0) // _BLOCK * _BLOCK, latest + 1, _BLOCK):
        last = 0
        while last < span:  # a run of tokens that read the same keys here
            first, last, end = last, last + 1, at(plan, last)[_POSITION] + 1
            while last < span and _reads_alike(
                at(plan, first), at(plan, last), pages, page_size, block
            ):
                last, end = last + 1, max(end, at(plan, last)[_POSITION] + 1)
            top, rows, keys = first * group, (last - first) * group, min(_BLOCK, end - block)
            if keys <= 0:
                continue
            own = pages + at(plan, first)[_FIRST_PAGE]
            for i in range(0, keys, WIDTH):
                strip = _strip(cache, own, page_size, block + i)
                values = strided(strip + size * WIDTH, size * WIDTH // STREAMS)
                product(
                    at(scores, top) + i,
                    at(queries, top),
                    rows,
                    strip,
                    (1, WIDTH, size, 0),
                    False,
                    values,
                )
            for r in range(top, top + rows):
                visible, whole = (
                    at(plan, r // group)[_POSITION] + 1 - block,
                    (keys + WIDTH - 1) // WIDTH * WIDTH,
                )
                _soften(at(scores, r), whole, visible - window, visible, cap, at(mixed, r), size)
            following = at(plan, last - 1 + at(plan, last - 1)[_FOLLOWED])
            ahead = pages + following[_FIRST_PAGE], 0, following[_POSITION] + 1
            if block + _BLOCK < end:
                ahead = own, block + _BLOCK, end
            _mix(
                at(mixed, top),
                at(scores, top),
                rows,
                (cache, own, page_size, block, gathered),
                keys,
                size,
                ahead,
            )

    for r in range(span * group):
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
        self._gathered = torch.empty(launch.threads, padded * _BLOCK, dtype=dtype)
        self._buffers: dict[Bucket, Plan] = {}
        # An odd number of heads from strip to strip spreads a layer's strips over the sets of the CPU's caches.
        self._strip_stride = (spec.layers * spec.kv_heads | 1) * self._head_stride
        self.bytes_per_page = spec.page_size // WIDTH * self._strip_stride * dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        """A strip's layers lie together, so that what is resident is what is in use, to one huge page."""
        strips = reserve(pages * self.bytes_per_page).view(self._dtype).view(-1, self._strip_stride)
        return [
            strips[:, layer * self._spec.kv_heads * self._head_stride :]
            for layer in range(self._spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        if bucket is None:
            plan = Plan(np.empty((layout.tokens, len(_COLUMNS)), np.int32), layout.pages)
        else:
            plan = self._buffers.get(bucket) or self._add_buffers(bucket)
            plan.pages[: len(layout.pages)] = layout.pages
        page_size, sharers = self._spec.page_size, max(_SHARED_QUERIES_PER_TASK // self._group, 1)
        sequences = layout.query_starts, layout.page_starts, layout.sequences
        self._launch(
            _plan,
            *plan,
            layout.slots,
            layout.positions,
            *sequences,
            page_size,
            self._span,
            sharers,
            rows=1,
        )
        return plan

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        spec, out = self._spec, torch.empty(q.shape, dtype=torch.float32)
        written = cache, self._head_stride, k, v, plan.rows, spec.head_size
        self._launch(_write, *written, rows=len(q), rows_per_task=WIDTH, columns=spec.kv_heads)
        data = out, q, cache, self._head_stride, *plan, self._scratch, self._gathered
        shape = spec.page_size, self._group, spec.head_size
        scoring = (
            float(spec.scale),
            spec.windows[layer] or spec.max_context,
            float(spec.soft_cap or 0),
        )
        self._launch(_attend, *data, *shape, *scoring, rows=len(q), columns=spec.kv_heads)
        return out, cache

    def _add_buffers(self, bucket: Bucket) -> Plan:
        most_pages = bucket.tokens * -(-self._spec.max_context // self._spec.page_size)
        pages = reserve(4 * most_pages, huge=False).numpy().view(np.int32)
        self._buffers[bucket] = Plan(np.empty((bucket.tokens, len(_COLUMNS)), np.int32), pages)
        return self._buffers[bucket]
