"""Batch invariance: tokens and logprobs have the same bits however a request is run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import PROSE, REAL, VOCAB
from xllm import LLM, SamplingParams

COMMON = [(7 * i) % VOCAB for i in range(330)]
PAGE_BYTES = 5 * 32 * (32 + 32) * 4  # for pages of 32 tokens

prompts = st.builds(
    lambda shared, own: COMMON[:shared] + own,
    st.integers(0, 40) | st.integers(240, 330),
    st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=20),
)
params = st.builds(
    SamplingParams,
    seed=st.integers(0, 2**64 - 1),
    temperature=st.sampled_from([0, 0.7, 1.5]),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.8]),
    min_p=st.sampled_from([0, 0.05]),
    repetition_penalty=st.sampled_from([1, 1.3]),
    frequency_penalty=st.sampled_from([0, 0.5]),
    n=st.integers(1, 3),
    max_tokens=st.integers(1, 40),
    logprobs=st.just(2),
    prompt_logprobs=st.sampled_from([None, None, 1]),
    regex=st.sampled_from([None, None, "[a-z ]{5,30}"]),
    priority=st.sampled_from(["NORMAL", "HIGH"]),
)
engines = st.fixed_dictionaries(
    {
        "max_tokens_per_batch": st.sampled_from([7, 33, 100, 512]),
        "max_tokens_per_chunk_for_prefill": st.sampled_from([-1, 19, 64]),
        "enable_chunked_prefill": st.sampled_from([True, True, False]),
        "enable_prefix_cache": st.booleans(),
        "enable_graph": st.booleans(),
        "enable_schedule_overlap": st.booleans(),
        "max_tokens_for_graph_mode": st.sampled_from([0, 16]),
        "speculative_algorithm": st.sampled_from(["lookup", "quantized"]),
        "num_speculative_tokens": st.sampled_from([0, 2, 7]),
        "enable_adaptive_speculation": st.sampled_from([False, False, True]),
        "block_size": st.sampled_from([32, 64]),
        "max_cache_size": st.sampled_from([16 * PAGE_BYTES, 100 * PAGE_BYTES]),
    }
)


def answers(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def undisturbed(model, **options):
    plain = {"enable_graph": False, "enable_prefix_cache": False, "num_speculative_tokens": 0}
    return LLM(model, device="cpu", max_seqs_per_batch=1, **plain, **options)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def alone(request, tiny):
    with undisturbed(tiny, dtype=request.param) as llm:
        yield llm


@settings(max_examples=25)
@given(st.lists(st.tuples(prompts, params), min_size=1, max_size=8), engines)
def test_alone_or_in_a_crowd(tiny, alone, requests, engine):
    all_prompts, all_params = zip(*requests, strict=True)
    expected = answers(alone.generate(all_prompts, all_params))

    with LLM(tiny, device="cpu", dtype=alone.config.dtype, **engine) as llm:
        assert answers(llm.generate(all_prompts, all_params)) == expected
        assert answers(llm.generate(all_prompts, all_params)) == expected  # now with a warm cache
        assert llm.stats().used_pages == 0


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_does_not_change_a_bit(tiny, threads):
    request = SamplingParams(seed=0, max_tokens=20, logprobs=2, n=3)
    with LLM(tiny, device="cpu") as llm:
        expected = answers(llm.generate(PROSE[:700], request))

    with LLM(tiny, device="cpu", plugin_options={"cpu": {"threads": threads}}) as llm:
        assert answers(llm.generate(PROSE[:700], request)) == expected


@pytest.mark.real
def test_a_real_model_chunked_cached_preempted_and_captured():
    texts = [PROSE[:900] + PROSE[1000 * i : 1000 * i + 100] for i in range(1, 7)]
    request = SamplingParams(seed=1, max_tokens=50, logprobs=3, top_p=0.9, ignore_eos=True)
    with undisturbed(REAL) as llm:
        expected = answers(llm.generate(texts, request))

    with LLM(REAL, device="cpu", max_tokens_per_batch=75, max_cache_size=10 * 2**20) as llm:
        outputs = llm.generate(texts, request)
        stats = llm.stats()

    assert answers(outputs) == expected
    assert outputs[-1].num_cached_tokens > 0
    assert stats.preemptions > 0
    assert stats.device.graph_replays > 0
    assert stats.device.eager_steps.total() == 0
    assert stats.used_pages == 0
