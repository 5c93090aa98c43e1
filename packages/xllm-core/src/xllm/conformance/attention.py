"""The check of attention: steps that mix prompts and decoding, on scattered pages."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from xllm.backend import Attention, AttentionSpec, BatchLayout, ceil_div
from xllm.backend.active import Backend
from xllm.conformance.context import CheckContext, require
from xllm.engine.cache.tables import batch_layout

_LONG = 300  # past the blocks in which kernels usually take keys


def check_attention(context: CheckContext) -> None:
    page_sizes = context.backend.capabilities.page_sizes
    base = AttentionSpec(
        heads=6,
        kv_heads=2,
        head_size=64,
        scale=0.2,
        page_size=page_sizes[0],
        max_context=2048,
        windows=(None,),
    )
    cases = {
        "grouped queries": evolve(base, windows=(None, None)),
        "heads of 20": evolve(base, heads=2, head_size=20),
        "one KV head of 128, largest pages": evolve(
            base, heads=5, kv_heads=1, head_size=128, page_size=max(page_sizes)
        ),
        "heads of 256": evolve(base, heads=1, kv_heads=1, head_size=256, scale=0.1),
        "sliding windows": evolve(base, heads=2, kv_heads=1, windows=(5, 270)),
        "soft cap": evolve(base, heads=2, kv_heads=1, soft_cap=2.0),
    }
    for case, spec in cases.items():
        if made := context.make(case, spec):
            _compare(context, spec, *made)
    _race(context, evolve(base, heads=16, kv_heads=4))


def _compare(context: CheckContext, spec: AttentionSpec, op: Attention, judge: Attention) -> None:
    least = spec.page_values * context.target.dtype.itemsize
    too_small = f"bytes_per_page is {op.bytes_per_page}, but a page holds {least}"
    require(op.bytes_per_page >= least, too_small)

    # New tokens for each of four sequences: they stop before, at and after the end of a page.
    page = spec.page_size
    steps = [(page - 1, 1, 0, _LONG), (1, page + 1, 3, 1), (1, 0, 1, 18), (1, 1, 1, 1)]
    pages, layouts = _layouts(steps, page)
    judge_caches = judge.allocate(pages)
    with context.stream.scope():
        caches = op.allocate(pages)

    for layout in layouts:
        judge_plan = judge.plan(layout, None)
        with context.stream.scope():
            plan = op.plan(layout, None)
        for layer in range(spec.layers):
            q, k, v = _random_inputs(context, spec, layout.tokens)
            expected, judge_caches[layer] = judge.attend(
                layer, q, k, v, judge_caches[layer], judge_plan
            )
            with context.stream.scope():
                q, k, v = (context.to_device(each, strided=True) for each in (q, k, v))
                out, caches[layer] = op.attend(layer, q, k, v, caches[layer], plan)
                [got] = context.stream.fetch(out)
            context.compare(got, expected, floor=0.5)


def _random_inputs(context: CheckContext, spec: AttentionSpec, rows: int) -> list[Tensor]:
    """Queries, keys and values."""
    head_counts = spec.heads, spec.kv_heads, spec.kv_heads
    return [context.data.random(rows, heads * spec.head_size) for heads in head_counts]


def _layouts(steps: Sequence[tuple[int, ...]], page_size: int) -> tuple[int, list[BatchLayout]]:
    """How many pages the steps need, and their layouts."""
    lengths = np.cumsum(steps, axis=0)
    sequences = lengths.shape[1]
    width = ceil_div(int(lengths.max()), page_size)
    shuffled = np.random.default_rng(0).permutation(sequences * width) + 1
    tables = shuffled.astype(np.int32).reshape(sequences, width)

    layouts = []
    for counts, ends in zip(steps, lengths.tolist(), strict=True):
        active = [i for i, count in enumerate(counts) if count]
        pages = [tables[i, : ceil_div(ends[i], page_size)] for i in active]
        query_starts = [0, *accumulate(counts[i] for i in active)]
        page_starts = [0, *accumulate(map(len, pages))]
        contexts = [ends[i] for i in active]
        layout = batch_layout(query_starts, contexts, page_starts, np.concatenate(pages), page_size)
        layouts.append(layout)
    return tables.size + 1, layouts


def _race(context: CheckContext, spec: AttentionSpec) -> None:
    """Eight sequences decode at a context of 512."""
    pages, (prefill, decode) = _layouts([(511,) * 8, (1,) * 8], spec.page_size)

    def prefilled(backend: Backend) -> Any:
        op = backend.attention(spec)
        q, k, v = map(context.to_device, _random_inputs(context, spec, prefill.tokens))
        _, cache = op.attend(0, q, k, v, op.allocate(pages)[0], op.plan(prefill, None))
        plan = op.plan(decode, None)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal cache
            out, cache = op.attend(0, q, k, v, cache, plan)
            return out

        return attend

    context.race(prefilled, *_random_inputs(context, spec, decode.tokens))
