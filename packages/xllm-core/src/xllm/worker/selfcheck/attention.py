"""The probes of attention, alone and fused with RoPE: a step of prompts, then one of decoding."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import Attention, AttentionSpec, BatchLayout, ceil_div
from xllm.backend.active import Offer
from xllm.backend.cases import CaseData
from xllm.engine.cache.tables import batch_layout
from xllm.worker.selfcheck.compare import Comparison, Probe, Work
from xllm.worker.selfcheck.sparse import ChoosingAttention, index_inputs

INT8_CACHE_TOLERANCE = 0.08  # a backend need not round as the reference does
_PROBED_TOP_K = 20  # so that a short prompt has keys to leave out


class Steps(NamedTuple):
    """For each step, the new tokens of each sequence."""

    counts: list[tuple[int, ...]]
    shared: int = 0
    """The leading tokens that only the first sequence computes, and whose pages all have."""


def random_inputs(data: CaseData, spec: AttentionSpec, rows: int) -> list[Tensor]:
    """Queries, keys and values, as the op from `as_dense` takes them."""
    head_counts = spec.heads, spec.kv_heads, spec.kv_heads
    q, k, v = (data.random(rows, heads * spec.head_size) for heads in head_counts)
    return [q, k, index_inputs(data, spec.indexer, rows) if spec.indexer else v]


def as_dense(attention: Any, spec: AttentionSpec) -> Attention:
    """An op whose `attend` needs no chosen keys."""
    return ChoosingAttention(attention, spec) if spec.indexer else attention


def step_layouts(steps: Steps, page_size: int) -> tuple[int, list[BatchLayout]]:
    """How many pages the steps need, and their layouts."""
    lengths = np.cumsum(steps.counts, axis=0)
    lengths[:, 1:] += steps.shared
    sequences = lengths.shape[1]
    width = ceil_div(int(lengths.max()), page_size)
    shuffled = np.random.default_rng(0).permutation(sequences * width) + 1
    tables = shuffled.astype(np.int32).reshape(sequences, width)
    shared_pages = steps.shared // page_size
    tables[1:, :shared_pages] = tables[0, :shared_pages]

    layouts = []
    for counts, ends in zip(steps.counts, lengths.tolist(), strict=True):
        active = [i for i, count in enumerate(counts) if count]
        pages = [tables[i, : ceil_div(ends[i], page_size)] for i in active]
        query_starts = [0, *accumulate(counts[i] for i in active)]
        page_starts = [0, *accumulate(map(len, pages))]
        contexts = [ends[i] for i in active]
        layout = batch_layout(query_starts, contexts, page_starts, np.concatenate(pages), page_size)
        layouts.append(layout)
    return tables.size + 1, layouts


def sink_arguments(spec: AttentionSpec) -> list[Tensor]:
    """The last argument of `attend`, if there is one."""
    return [torch.linspace(-2, 6, spec.heads)] if spec.sinks else []


class _Scenario:
    """Steps with their inputs, for one layer of each window."""

    def __init__(self, comparison: Comparison, spec: AttentionSpec, rows: int) -> None:
        prompt = max(min(rows + spec.page_size, spec.max_context - 1), 1)
        counts: list[tuple[int, ...]] = [(prompt, min(prompt, 2)), (1, 1)]
        self._comparison = comparison
        self._pages, self._layouts = step_layouts(Steps(counts[: spec.max_context]), spec.page_size)
        self._layers = sorted({spec.windows.index(window) for window in spec.windows})
        if spec.indexer:  # the first layer, and one that reuses its choice
            reusing = [layer for layer in range(spec.layers) if layer not in spec.indexer_layers]
            self._layers += reusing[:1]
        self._sinks = sink_arguments(spec)
        self._least_tolerance = INT8_CACHE_TOLERANCE if spec.cache_dtype else 0.0

        # Scores stay near 1, whatever the scale. A power of two keeps the queries exact.
        q_scale = 2.0 ** -round(math.log2(spec.scale * spec.head_size**0.5))
        self._inputs = []
        for layout in self._layouts:
            q, k, v = random_inputs(comparison.data, spec, layout.tokens)
            self._inputs.append([q * q_scale, k, v, torch.tensor(layout.positions)])

    def on_host(self, attention: Attention) -> list[Tensor]:
        return self._runner(attention, _unrotated(attention), self._inputs, self._sinks)()

    def on_device(self, attention: Attention, attend: Any) -> tuple[list[Tensor], Work]:
        """The results, and how to queue the steps again."""
        comparison = self._comparison
        with comparison.stream.scope():
            inputs = [list(map(comparison.to_device, step)) for step in self._inputs]
            sinks = [
                comparison.stream.to_device(each, comparison.target.device) for each in self._sinks
            ]
            run = self._runner(attention, attend, inputs, sinks)
            return comparison.stream.fetch(*run()), lambda: run()[-1]

    def check(self, attention: Attention, attend: Any, op: object, expected: list[Tensor]) -> Work:
        results, work = self.on_device(attention, attend)
        tolerance = max(self._comparison.allowed(op), self._least_tolerance)
        for got, right in zip(results, expected, strict=True):
            self._comparison.compare_rows(got, right, tolerance)
        return work

    def _runner(
        self, attention: Attention, attend: Any, inputs: list[list[Tensor]], sinks: list[Tensor]
    ) -> Callable[[], list[Tensor]]:
        caches = attention.allocate(self._pages)

        def run() -> list[Tensor]:
            results = []
            for layout, (q, k, v, positions) in zip(self._layouts, inputs, strict=True):
                plan = attention.plan(layout, None)
                for layer in self._layers:  # RoPE may overwrite its inputs
                    out, caches[layer] = attend(
                        layer, q.clone(), k.clone(), v, positions, caches[layer], plan, *sinks
                    )
                    results.append(out)
            return results

        return run


def attention_probe(comparison: Comparison, offer: Offer, spec: AttentionSpec, rows: int) -> Probe:
    if spec.indexer:
        spec = evolve(spec, indexer=evolve(spec.indexer, top_k=_PROBED_TOP_K))
    scenario = _Scenario(comparison, spec, rows)
    expected = scenario.on_host(as_dense(spec.reference(comparison.data.host), spec))

    def run(kernel: str) -> Work | None:
        fresh = comparison.backend.offer(offer.provider, spec, {})  # each allocates only once
        op = fresh and fresh.kernel(kernel)
        if op is None:
            return None
        return scenario.check(op, _unrotated(as_dense(op, spec)), op, expected)

    return Probe(rows, run)


def fused_probe(comparison: Comparison, offer: Offer, spec: AttentionSpec, rows: int) -> Probe:
    """The judge is the fused op's parts, one after the other. They have been checked already."""
    backend = comparison.backend
    scenario = _Scenario(comparison, spec, rows)

    def fresh_parts() -> dict[str, Any]:
        return offer.weights | {"attention": backend.make(spec)}

    parts = fresh_parts()
    with comparison.stream.scope():
        unfused = offer.spec.reference(backend.target, **parts)
    expected, _ = scenario.on_device(parts["attention"], unfused)

    def run(kernel: str) -> Work | None:
        parts = fresh_parts()
        fresh = backend.offer(offer.provider, offer.spec, parts)
        op = fresh and fresh.kernel(kernel)
        return None if op is None else scenario.check(parts["attention"], op, op, expected)

    return Probe(rows, run)


def _unrotated(attention: Attention) -> Any:
    """Its `attend`, with the arguments of a `RotaryAttend`."""
    return lambda layer, q, k, v, positions, *state: attention.attend(layer, q, k, v, *state)
