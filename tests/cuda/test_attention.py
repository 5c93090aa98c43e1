"""How steps are cut into tasks, and the kernel's paths that need long contexts or many heads."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from xllm.backend import AttentionSpec, HostStream, Target, ceil_div
from xllm.backend.accelerator import Sender
from xllm.engine.cache.tables import batch_layout

SPEC = AttentionSpec(
    heads=4, kv_heads=1, head_size=32, scale=0.2, page_size=16, max_context=2**17, windows=(None,)
)
CPU = torch.device("cpu")


def layout_of(new_tokens, contexts):
    page_starts = [0, *accumulate(ceil_div(context, SPEC.page_size) for context in contexts)]
    pages = np.arange(page_starts[-1], 0, -1, dtype=np.int32)
    return batch_layout([0, *accumulate(new_tokens)], contexts, page_starts, pages, SPEC.page_size)


def planned(spec, layout):
    """The plan for the layout's bucket on an H100, and the sizes that every such plan must have."""
    from xllm_cuda.attention import PagedAttention, bucket_of
    from xllm_cuda.gpu import Gpu

    target = Target(index=0, device=CPU, dtype=torch.bfloat16, activation_dtype=torch.bfloat16)
    attention = PagedAttention(Gpu(90, 132), target, spec, Sender(HostStream(), CPU))
    bucket = bucket_of(layout)
    return attention.plan(layout, bucket), attention._table_sizes(bucket)


@given(
    sequences=st.lists(
        st.tuples(st.just(1) | st.integers(1, 80), st.integers(0, 3000) | st.integers(0, 100_000)),
        min_size=1,
        max_size=12,
    ),
    heads=st.sampled_from([(32, 32), (32, 8), (28, 4), (16, 1), (128, 1)]),
)
def test_any_step_fits_the_tables_of_its_bucket(device, sequences, heads):
    new_tokens = [new for new, _ in sequences]
    layout = layout_of(new_tokens, [new + old for new, old in sequences])
    plan, sizes = planned(evolve(SPEC, heads=heads[0], kv_heads=heads[1]), layout)

    assert (len(plan.decode_tasks), len(plan.merges), len(plan.prefill_tasks)) == sizes
    tasks = torch.cat([plan.decode_tasks, plan.prefill_tasks]).tolist()
    rows = [row + i for row, count, _, _, split, _ in tasks if not split for i in range(count)]
    assert sorted(rows) == list(range(layout.tokens))


def test_splits_follow_the_contexts_within_one_bucket(device):
    def splits(*contexts):
        plan, _ = planned(evolve(SPEC, heads=32, kv_heads=8), layout_of([1] * 4, contexts))
        return {row: splits for row, count, *_, splits in plan.decode_tasks.tolist() if count}

    assert splits(100, 100, 100, 100) == {0: 1, 1: 1, 2: 1, 3: 1}
    assert splits(100, 100_000, 100, 100) == {0: 1, 1: 33, 2: 1, 3: 1}
    assert splits(8000, 8000, 8000, 8000) == {0: 9, 1: 9, 2: 9, 3: 9}


def attend(comparison, op, spec, layout, bucket=None):
    """The op's output and the reference's, on a cache that is full of random keys."""
    data = comparison.data
    judge = spec.reference(data.host)
    [cache] = judge.allocate(len(layout.pages) + 1)
    cache.copy_(data.random(*cache.shape))
    heads = spec.heads, spec.kv_heads, spec.kv_heads
    q, k, v = (data.random(layout.tokens, count * spec.head_size) for count in heads)
    sinks = [data.random(spec.heads) + 5] if spec.sinks else []

    def run(q, k, v, cache):
        own_sinks = [each.to(q.device) for each in sinks]
        return op.attend(0, q, k, v, cache, op.plan(layout, bucket), *own_sinks)[0]

    [got] = comparison.run(run, q, k, v, cache.clone())
    expected, _ = judge.attend(0, q, k, v, cache, judge.plan(layout, None), *sinks)
    return got, expected


@pytest.mark.parametrize(
    "changes",
    [
        {"sinks": True},
        {"head_size": 512, "windows": (40,)},
        {"windows": (600,)},
        {"windows": (700,), "chunked": True},
        {"heads": 20, "head_size": 80, "latent_size": 64},
    ],
    ids=str,
)
def test_split_keys_in_a_bucket(comparison_for, changes):
    from xllm_cuda.attention import bucket_of

    comparison = comparison_for("float16")
    spec = evolve(SPEC, **changes)
    layout = layout_of([1, 3, 1], [30, 1100, 520])

    op = comparison.backend.attention(spec)
    got, expected = attend(comparison, op, spec, layout, bucket_of(layout))

    comparison.compare(got, expected, floor=0.1)


@pytest.mark.parametrize("window", [None, 100])
def test_flash_attention_takes_long_prompts_beside_other_sequences(comparison_for, window):
    comparison = comparison_for("float16")
    spec = evolve(SPEC, windows=(window,))
    layout = layout_of([1, 260, 20, 256], [50, 300, 20, 256])
    offer = comparison.backend.offer(comparison.backend.providers[0], spec, {})
    op = offer.kernel("flash_prefill")

    got, expected = attend(comparison, op, spec, layout)

    comparison.compare(got, expected, floor=0.5)
    with comparison.stream.scope():
        assert len(op.plan(layout, None).prompts.rows) == 260 + 256
