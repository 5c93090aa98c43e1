"""The check of attention: steps that mix prompts and decoding, on scattered pages."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import methodcaller
from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from xllm.backend import Attention, AttentionSpec, BatchLayout
from xllm.backend.active import Backend
from xllm.conformance.context import CheckContext, require
from xllm.engine.step import batch_layout

_LONG = 300  # past the blocks in which kernels usually take keys


def check_attention(trial: CheckContext) -> None:
    sizes = trial.backend.capabilities.page_sizes
    base = AttentionSpec(
        heads=6,
        kv_heads=2,
        head_size=64,
        scale=0.2,
        page_size=sizes[0],
        max_context=2048,
        windows=(None, None),
    )
    cases = {
        "grouped queries": base,
        "heads of 20": evolve(base, heads=2, head_size=20, windows=(None,)),
        "one KV head of 128, largest pages": evolve(
            base, heads=5, kv_heads=1, head_size=128, page_size=max(sizes), windows=(None,)
        ),
        "heads of 256": evolve(
            base, heads=1, kv_heads=1, head_size=256, scale=0.1, windows=(None,)
        ),
        "sliding windows": evolve(base, heads=2, kv_heads=1, windows=(5, 270)),
        "soft cap": evolve(base, heads=2, kv_heads=1, soft_cap=2.0, windows=(None,)),
    }
    for case, spec in cases.items():
        if ops := trial.make(case, methodcaller("attention", spec)):
            _compare(trial, spec, *ops)
    _race(trial, evolve(base, heads=16, kv_heads=4, windows=(None,)))


def _compare(trial: CheckContext, spec: AttentionSpec, op: Attention, judge: Attention) -> None:
    page = spec.page_size
    least = spec.page_values * trial.target.dtype.itemsize
    require(
        op.bytes_per_page >= least,
        f"bytes_per_page is {op.bytes_per_page}, but a page holds {least}",
    )
    # New tokens for each of four sequences: they stop before, at and after the end of a page.
    steps = [(page - 1, 1, 0, _LONG), (1, page + 1, 3, 1), (1, 0, 1, 18), (1, 1, 1, 1)]
    pages, layouts = _layouts(steps, page)
    with trial.stream.scope():
        caches = op.allocate(pages)
    judged = judge.allocate(pages)
    for layout in layouts:
        with trial.stream.scope():
            plan = op.plan(layout, None)
        for layer in range(spec.layers):
            q, k, v = (
                trial.random(layout.tokens, n * spec.head_size)
                for n in (spec.heads, spec.kv_heads, spec.kv_heads)
            )
            expected, judged[layer] = judge.attend(
                layer, q, k, v, judged[layer], judge.plan(layout, None)
            )
            with trial.stream.scope():
                placed = (trial.place(each, strided=True) for each in (q, k, v))
                got, caches[layer] = op.attend(
                    layer, next(placed), next(placed), next(placed), caches[layer], plan
                )
                [got] = trial.stream.fetch(got)
            trial.compare(got, expected, floor=0.5)


def _layouts(steps: Sequence[tuple[int, ...]], page_size: int) -> tuple[int, Iterator[BatchLayout]]:
    """How many pages the steps need, and their layouts."""
    totals = np.sum(steps, axis=0)
    each = -(-int(totals.max()) // page_size)
    tables = (
        (np.random.default_rng(0).permutation(len(totals) * each) + 1)
        .astype(np.int32)
        .reshape(-1, each)
    )

    def layout(counts: tuple[int, ...], ends: Any) -> BatchLayout:
        active = [i for i, count in enumerate(counts) if count]
        pages = [tables[i, : -(-ends[i] // page_size)] for i in active]
        queries, starts = (
            [0, *accumulate(counts[i] for i in active)],
            [0, *accumulate(map(len, pages))],
        )
        return batch_layout(
            queries, [ends[i] for i in active], starts, np.concatenate(pages), page_size
        )

    return tables.size + 1, map(layout, steps, np.cumsum(steps, axis=0))


def _race(trial: CheckContext, spec: AttentionSpec) -> None:
    """Eight sequences decode at a context of 512."""
    pages, (prompts, decode) = _layouts([(511,) * 8, (1,) * 8], spec.page_size)
    widths = [heads * spec.head_size for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]

    def factory(backend: Backend) -> Any:
        op = backend.attention(spec)
        q, k, v = (trial.place(trial.random(prompts.tokens, width)) for width in widths)
        _, cache = op.attend(0, q, k, v, op.allocate(pages)[0], op.plan(prompts, None))
        plan = op.plan(decode, None)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal cache
            out, cache = op.attend(0, q, k, v, cache, plan)
            return out

        return attend

    trial.race(factory, *(trial.random(8, width) for width in widths))
