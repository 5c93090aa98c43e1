"""The check of attention: steps that mix prompts and decoding, on scattered pages."""

from typing import Any

import numpy as np
from attrs import evolve
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, IndexerSpec
from xllm.backend.active import Backend
from xllm.conformance.context import CheckContext, require
from xllm.engine.cache.groups import window_pages
from xllm.worker.selfcheck.attention import (
    INT8_CACHE_TOLERANCE,
    Steps,
    as_dense,
    random_inputs,
    sink_arguments,
    step_layouts,
)

_LONG = 300  # past the blocks in which kernels usually take keys
_IMAGE_TOKENS = 57  # so that one image lies across the end of such a block
_NARROW_TOLERANCE = 6e-3  # that of float16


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
    latent = evolve(base, heads=3, kv_heads=1, head_size=96, latent_size=72)
    indexer = IndexerSpec(heads=7, head_size=40, top_k=21)
    sparse = evolve(latent, indexer=indexer, indexer_layers=(0,))
    cases = {
        "grouped queries": evolve(base, windows=(None, None)),
        "heads of 20": evolve(base, heads=2, head_size=20),
        "one KV head of 128, largest pages": evolve(
            base, heads=5, kv_heads=1, head_size=128, page_size=max(page_sizes)
        ),
        "heads of 256": evolve(base, heads=1, kv_heads=1, head_size=256, scale=0.1),
        "sliding windows": evolve(base, heads=2, kv_heads=1, windows=(5, 270)),
        "soft cap": evolve(base, heads=2, kv_heads=1, soft_cap=2.0),
        "latent attention": latent,
        "latent attention at DeepSeek's size": evolve(
            base, heads=3, kv_heads=1, head_size=576, latent_size=512, scale=0.07
        ),
        "chunks": evolve(base, heads=2, kv_heads=1, windows=(7, 290), chunked=True),
        "sinks": evolve(base, heads=4, windows=(None, 5), sinks=True),
        "bidirectional": evolve(base, heads=2, kv_heads=1, windows=(None, 5), bidirectional=True),
        "int8 cache": evolve(base, heads=4, cache_dtype="int8"),
        "sparse attention, with a choice reused": evolve(sparse, windows=(None, None)),
        "sparse attention over many keys, in int8": evolve(
            sparse, indexer=evolve(indexer, top_k=270), cache_dtype="int8"
        ),
    }
    for case, spec in cases.items():
        _check_groups(context, case, [spec], _mixed_steps(spec.page_size))

    sliding = evolve(base, heads=2, kv_heads=1, windows=(100,))
    _check_groups(context, "freed pages", [sliding], _forked_steps())
    groups = [evolve(sliding, windows=(w,), shares_caches=True) for w in (None, 5)]
    _check_groups(context, "cache groups", groups, Steps([(20, 3), (1, 1)]))
    _race(context, evolve(base, heads=16, kv_heads=4))


def _mixed_steps(page_size: int) -> Steps:
    """Four sequences, which stop before, at and after the end of a page."""
    return Steps(
        [(page_size - 1, 1, 0, _LONG), (1, page_size + 1, 3, 1), (1, 0, 1, 18), (1, 1, 1, 1)]
    )


def _forked_steps() -> Steps:
    """Two sequences with a common prefix, of which the first has freed what the second reads."""
    return Steps([(_LONG + 20, 0), (1, 1), (1, 2)], shared=256)


def _check_groups(
    context: CheckContext, case: str, specs: list[AttentionSpec], steps: Steps
) -> None:
    """Run the steps on groups that share the first one's caches. The judge frees no page."""
    made = [pair for spec in specs if (pair := context.make(case, spec))]
    if not made:
        return
    require(len(made) == len(specs), "it serves some groups of a model, but not all")
    spec = specs[0]
    ops, judges = ([as_dense(op, spec) for op in each] for each in zip(*made, strict=True))
    least = spec.page_values * (1 if spec.cache_dtype else context.target.dtype.itemsize)
    too_small = f"bytes_per_page is {ops[0].bytes_per_page}, but a page holds {least}"
    require(ops[0].bytes_per_page >= least, too_small)

    pages, layouts = step_layouts(steps, spec.page_size)
    if spec.bidirectional:
        layouts = [_seeing_ahead(layout) for layout in layouts]
    judge_caches = [judge.allocate(pages) for judge in judges]
    with context.stream.scope():
        caches = ops[0].allocate(pages * len(specs))
        judge_sinks = sink_arguments(spec)
        sinks = [context.stream.to_device(each, context.target.device) for each in judge_sinks]
    tolerance = _tolerance(context, spec)

    for layout in layouts:
        with context.stream.scope():
            plans = [
                op.plan(_group_layout(layout, specs[group], group * pages), None)
                for group, op in enumerate(ops)
            ]
        for op, plan, judge, judge_cache in zip(ops, plans, judges, judge_caches, strict=True):
            judge_plan = judge.plan(layout, None)
            for layer in range(spec.layers):
                q, k, v = random_inputs(context.data, spec, layout.tokens)
                judged = judge_cache[layer], judge_plan, *judge_sinks
                expected, _ = judge.attend(layer, q, k, v, *judged)
                with context.stream.scope():
                    q, k, v = (context.to_device(each, strided=True) for each in (q, k, v))
                    out, caches[layer] = op.attend(layer, q, k, v, caches[layer], plan, *sinks)
                    [got] = context.stream.fetch(out)
                context.compare(got, expected, tolerance=tolerance, floor=0.5)


def _seeing_ahead(layout: BatchLayout) -> BatchLayout:
    """Every other run of positions is an image, as far as the step has its tokens."""
    runs = layout.positions // _IMAGE_TOKENS
    ends = layout.context_lengths.repeat(np.diff(layout.query_starts))
    image_ends = np.minimum((runs + 1) * _IMAGE_TOKENS, ends)
    return evolve(layout, last_keys=np.where(runs % 2 == 0, image_ends - 1, layout.positions))


def _tolerance(context: CheckContext, spec: AttentionSpec) -> float:
    if spec.cache_dtype:
        return INT8_CACHE_TOLERANCE
    if context.backend.capabilities.narrow_products and context.target.dtype.itemsize == 2:
        return max(context.tolerance, _NARROW_TOLERANCE)
    return context.tolerance


def _group_layout(layout: BatchLayout, spec: AttentionSpec, first_page: int) -> BatchLayout:
    """The layout on a group's own pages, with those behind its windows freed as the engine does."""
    pages = layout.pages + first_page
    if kept := window_pages(spec.widest_window, spec.page_size):
        filled = layout.positions[layout.query_starts[:-1]] // spec.page_size
        for start, freed in zip(layout.page_starts[:-1], (filled - kept).clip(0), strict=True):
            pages[start : start + freed] = pages[start + freed]
    return evolve(layout, pages=pages, slots=layout.slots + first_page * spec.page_size)


def _race(context: CheckContext, spec: AttentionSpec) -> None:
    """Eight sequences decode at a context of 512."""
    steps = Steps([(511,) * 8, (1,) * 8])
    pages, (prefill, decode) = step_layouts(steps, spec.page_size)

    def prefilled(backend: Backend) -> Any:
        op = backend.attention(spec)
        q, k, v = map(context.to_device, random_inputs(context.data, spec, prefill.tokens))
        _, cache = op.attend(0, q, k, v, op.allocate(pages)[0], op.plan(prefill, None))
        plan = op.plan(decode, None)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal cache
            out, cache = op.attend(0, q, k, v, cache, plan)
            return out

        return attend

    context.race(prefilled, *random_inputs(context.data, spec, decode.tokens))
