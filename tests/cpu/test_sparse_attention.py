"""The kernels of sparse attention: their bits however work is cut, and what they read."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from attrs import evolve

from xllm.backend import AttentionSpec, IndexerSpec, Target, ceil_div
from xllm.engine.cache.tables import batch_layout
from xllm_cpu.kernels.attention import PagedSparseAttention
from xllm_cpu.launcher import Launcher

PAGE = 32
TOKENS = 1100
INDEXER = IndexerSpec(heads=13, head_size=24, top_k=300)
SPEC = AttentionSpec(
    heads=4,
    kv_heads=1,
    head_size=56,
    latent_size=40,
    scale=0.125,
    page_size=PAGE,
    max_context=TOKENS,
    windows=(None,),
    indexer=INDEXER,
    indexer_layers=(0,),
)
HOST = torch.device("cpu")
EXACT = Target(index=0, device=HOST, dtype=torch.float32, activation_dtype=torch.float32)


@pytest.fixture(scope="module")
def launchers():
    """By their number of threads."""
    made = {threads: Launcher(threads) for threads in (1, 3)}
    yield made
    for launcher in made.values():
        launcher.close()


@pytest.fixture
def inputs():
    """Queries and latent vectors, then the indexer's queries, keys and weights."""
    generator = torch.Generator().manual_seed(0)
    of_indexer = INDEXER.heads * INDEXER.head_size, INDEXER.head_size, INDEXER.heads
    widths = SPEC.heads * SPEC.head_size, SPEC.head_size, *of_indexer
    return [torch.randn(TOKENS, width, generator=generator) for width in widths]


def run(op, inputs, cuts=(), stale=None):
    """One sequence's outputs, and the choices that left keys out, in steps that end at `cuts`."""
    [cache] = op.allocate(ceil_div(TOKENS, PAGE) + 1)
    if stale is not None:
        for memory in cache:
            memory.view(torch.uint8).fill_(stale)

    outputs = []
    choices = []
    for start, end in pairwise([0, *cuts, TOKENS]):
        pages = np.arange(1, 1 + ceil_div(end, PAGE), dtype=np.int32)
        plan = op.plan(batch_layout([0, end - start], [end], [0, len(pages)], pages, PAGE), None)
        q, k, *of_indexer = (x[start:end] for x in inputs)
        choices.append(op.choose(0, *of_indexer, cache, plan)[0])
        outputs.append(op.attend(0, q, k, k, cache, plan, choices[-1])[0])
    return torch.cat(outputs), torch.cat(choices)[INDEXER.top_k :]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_steps_threads_and_stale_memory_change_no_bit(launchers, inputs, dtype):
    whole, choices = run(PagedSparseAttention(launchers[1], SPEC, dtype), inputs)

    op = PagedSparseAttention(launchers[3], SPEC, dtype)
    cuts = [1, 7, 255, 257, 299, 300, 301, 800, 1024, 1025, 1030, 1099]
    in_steps, choices_in_steps = run(op, inputs, cuts, stale=0xFF)  # 0xFF makes NaNs

    assert choices_in_steps.equal(choices)
    assert in_steps.equal(whole)


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.999), (torch.float32, 0.99999)])
def test_nearly_all_chosen_keys_are_the_references(launchers, inputs, dtype, share):
    _, got = run(PagedSparseAttention(launchers[1], SPEC, dtype), inputs)
    _, expected = run(SPEC.reference(EXACT), inputs)

    is_expected = torch.zeros(len(expected), TOKENS).scatter(1, expected.long(), 1)
    assert is_expected.gather(1, got.long()).mean() > share


def test_a_key_that_was_not_chosen_is_not_read(launchers, inputs):
    expected, choices = run(PagedSparseAttention(launchers[1], SPEC, torch.float32), inputs)
    is_left_out = ~torch.isin(torch.arange(TOKENS), choices[-1])
    inputs[1][is_left_out] = torch.nan

    got, _ = run(PagedSparseAttention(launchers[1], SPEC, torch.float32), inputs)

    assert got[-1].equal(expected[-1])


@pytest.mark.parametrize("weight", [0.0, torch.nan])
def test_equal_or_broken_scores_choose_the_earliest_keys(launchers, inputs, weight):
    inputs[-1][:] = weight

    _, choices = run(PagedSparseAttention(launchers[1], SPEC, torch.float32), inputs)

    assert (choices == torch.arange(INDEXER.top_k)).all()


def test_only_layers_with_an_indexer_cache_its_keys(launchers):
    def page_bytes(*indexer_layers):
        spec = evolve(SPEC, windows=(None,) * 3, indexer_layers=indexer_layers)
        return PagedSparseAttention(launchers[1], spec, torch.float32).bytes_per_page

    padded_key_bytes = 32 * 4
    assert page_bytes(0, 2) - page_bytes(0) == PAGE * padded_key_bytes
