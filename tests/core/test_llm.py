import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import puppet
from support.checkpoints import BOS, VOCAB
from support.servers import until
from xllm import LLM, RequestError, SamplingParams
from xllm.errors import ConfigError, GenerationError

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


def test_prompts_come_as_text_ids_or_mappings_one_or_many(llm):
    [first] = llm.generate("The value", GREEDY)
    ids = first.prompt_token_ids
    outputs = llm.generate(["The value", ids, {"prompt_token_ids": ids}], [GREEDY] * 3)
    outputs += llm.generate(ids, GREEDY)
    assert [output.outputs for output in outputs] == [first.outputs] * 4
    assert first.prompt == "The value"
    assert first.finished
    assert first.usage.num_generated_tokens == 8
    assert llm.generate([]) == []


def test_a_stream_adds_up_to_the_whole(llm):
    params = SamplingParams(seed=1, max_tokens=60, n=2, logprobs=1)
    deltas = list(llm.stream_chat(HELLO, params))
    for choice in llm.chat(HELLO, params)[0].outputs:
        own = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.text for delta in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason


def test_a_chat_has_one_bos(llm):
    outputs = llm.chat([HELLO, HELLO], GREEDY)
    assert [output.prompt_token_ids.count(BOS) for output in outputs] == [1, 1]


def test_a_refusal_names_the_conversation(llm):
    with pytest.raises(RequestError) as refusal:
        llm.chat([HELLO, [{"role": "user", "content": "word " * 2000}]], GREEDY)
    assert refusal.value.field == "messages[1]"


def test_scoring_gives_an_entry_for_each_prompt_token_also_on_a_repeat(llm):
    prompt = list(range(10, 400))
    params = SamplingParams(max_tokens=0, prompt_logprobs=1, n=2)
    for _ in range(2):
        [output] = llm.generate(prompt, params)
        assert output.prompt_logprobs[0] is None
        assert [next(iter(entry)) for entry in output.prompt_logprobs[1:]] == prompt[1:]
        assert output.usage.num_generated_tokens == 0
        assert output.num_cached_tokens == 0
    assert llm.generate(prompt, GREEDY)[0].num_cached_tokens == 384


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([VOCAB], "outside the vocabulary"),
        ([-1], "outside the vocabulary"),
        ([1, 2.5], "token ids"),
        ([5] * 1100, "1100 tokens.*1024"),
        ("word " * 1_000_000, r"prompt\[1\]: has at least .* tokens"),
        ("a\ud800", "surrogate"),
        ({"prompt": "a", "audio": b""}, "audio"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_is_refused_before_anything_runs(llm, prompt, message):
    steps = llm.stats().device.stream_waits
    with pytest.raises(RequestError, match=message):
        llm.generate(["fine", prompt], GREEDY)
    assert llm.stats().device.stream_waits == steps


def test_what_can_never_fit_the_pool_is_refused_and_no_limit_means_until_it_is_full(tiny):
    with LLM(tiny, device="reference", max_cache_size=5 * 10240) as small:
        with pytest.raises(RequestError, match="KV cache holds 64 tokens"):
            small.generate([5] * 60, GREEDY)
        [output] = small.generate([5] * 50, SamplingParams(ignore_eos=True))
        assert output.usage.num_total_tokens == 64


@pytest.mark.parametrize(("chunk", "expected"), [(None, 24), (-1, 24), (10, 10)])
def test_the_prefill_chunk_defaults_to_the_batch(tiny, chunk, expected):
    with LLM(
        tiny, device="reference", max_tokens_per_batch=24, max_tokens_per_chunk_for_prefill=chunk
    ) as llm:
        llm.generate([5] * 120, SamplingParams(max_tokens=1))
        assert llm.config.max_tokens_per_chunk_for_prefill == expected
        assert llm.stats().device.stream_waits - 1 == 120 // expected


@pytest.mark.parametrize(
    "setting",
    [
        {"max_tokens_per_batch": 0},
        {"enable_graph": "no"},
        {"max_model_len": 2000},
        {"dtype": "int3"},
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        LLM(tiny, device="reference", **setting)


def test_random_seed_makes_unseeded_requests_repeat(tiny):
    def run():
        with LLM(tiny, device="reference", random_seed=3) as llm:
            return [
                output.outputs[0].text
                for output in llm.generate(["a", "a"], SamplingParams(max_tokens=8))
            ]

    first = run()
    assert first == run()
    assert first[0] != first[1]


def test_closing_a_stream_and_a_stop_string_both_free_the_pages(order, tiny):
    with LLM(tiny, device="puppet") as llm:
        order("slow")
        stream = llm.stream("a", SamplingParams(ignore_eos=True))
        next(stream)
        assert llm.stats().used_pages
        stream.close()
        llm.generate("a", SamplingParams(ignore_eos=True, stop="e"))
        until(lambda: not llm.stats().used_pages, seconds=5)


def test_logits_that_are_not_finite_fail_their_own_request_only(order, tiny):
    with LLM(tiny, device="puppet") as llm:
        puppet.script.extend([9, -1])
        with pytest.raises(GenerationError, match="not finite"):
            llm.generate("a", GREEDY)
        assert llm.generate("a", GREEDY)[0].finished
        with pytest.raises(GenerationError, match="ruled out") as failure:
            llm.generate(
                ["a", "b"], [SamplingParams(min_tokens=1, stop_token_ids=range(VOCAB)), GREEDY]
            )
        assert [output.finished for output in failure.value.outputs] == [False, True]
        assert not llm.stats().used_pages


def test_threads_share_the_engine(llm):
    prompts = [f"Number {i}" for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        texts = list(
            pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].outputs[0].text, prompts)
        )
    assert texts == [output.outputs[0].text for output in llm.generate(prompts, GREEDY)]


def test_a_dropped_model_leaves_no_thread(tiny):
    gc.collect()
    before = set(threading.enumerate())
    LLM(tiny).generate("a", GREEDY)
    gc.collect()
    assert set(threading.enumerate()) <= before
