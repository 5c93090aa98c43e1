import math
from collections import Counter

import pytest
import torch
from transformers import generation

from support.checkpoints import EOS, VOCAB, judged_logits
from xllm import RequestError, SamplingParams

PROMPT = [5, 300, 301, 40, 300]


def tokens(llm, **params):
    return [
        choice.token_ids for choice in llm.generate(PROMPT, SamplingParams(**params))[0].outputs
    ]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.3},
        {"top_k": 4},
        {"temperature": 0.4, "top_p": 0.5},
        {"min_p": 0.4},
        {"top_k": 9, "top_p": 0.6},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(llm, tiny, params):
    logits = judged_logits(tiny, PROMPT)[-1:]
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    for name, value in params.items():
        logits = warpers[name](value)(None, logits)
    counts = Counter(
        each[0]
        for seed in range(8)
        for each in tokens(llm, max_tokens=1, n=128, seed=seed, **params)
    )
    for token, probability in enumerate(logits.softmax(-1)[0].tolist()):
        expected = 1024 * probability
        assert abs(counts[token] - expected) <= 4 * math.sqrt(expected) + 2 * (expected > 0)


def test_penalties_and_bias_are_applied_as_defined(llm, tiny):
    bias = {300: 4.0, 77: 5.0, 78: -100}
    params = {
        "repetition_penalty": 1.4,
        "frequency_penalty": 0.6,
        "presence_penalty": -0.5,
        "logit_bias": bias,
    }
    [got] = tokens(llm, temperature=0, max_tokens=24, ignore_eos=True, **params)
    for i, token in enumerate(got):
        seen = PROMPT + got[:i]
        logits = generation.RepetitionPenaltyLogitsProcessor(1.4)(
            torch.tensor([seen]), judged_logits(tiny, seen)[-1:]
        )[0]
        for other, count in Counter(got[:i]).items():
            logits[other] -= 0.6 * count - 0.5
        for other, shift in bias.items():
            logits[other] += shift
        assert token == logits.argmax()
    assert got.count(77) > 1


def test_seeded_choices_differ_from_each_other_and_repeat(llm):
    first = tokens(llm, n=4, seed=7, max_tokens=8)
    assert len(set(map(tuple, first))) == 4
    assert tokens(llm, n=4, seed=7, max_tokens=8) == first
    assert tokens(llm, n=4, seed=8, max_tokens=8) != first
    assert tokens(llm, max_tokens=8) != tokens(llm, max_tokens=8)


@pytest.mark.parametrize(
    "params", [{"temperature": 1e-30}, {"top_p": 0}, {"top_k": 1, "temperature": 100}, {"min_p": 1}]
)
def test_extreme_values_are_greedy(llm, params):
    assert tokens(llm, max_tokens=6, **params) == tokens(llm, max_tokens=6, temperature=0)


def test_every_eos_of_the_checkpoint_stops_unless_too_early_or_ignored(llm):
    assert tokens(llm, logit_bias={EOS: 100}, max_tokens=9) == [[EOS]]
    assert tokens(llm, logit_bias={2: 100}, max_tokens=9) == [[2]]
    assert tokens(llm, logit_bias={EOS: 100}, max_tokens=3, ignore_eos=True) == [[EOS] * 3]
    assert tokens(llm, logit_bias={EOS: 100}, max_tokens=9, min_tokens=4)[0].index(EOS) == 4


def test_a_stop_token_ends_the_choice_and_is_not_in_its_text(llm):
    params = SamplingParams(logit_bias={70: 100}, stop_token_ids=[70])
    [choice] = llm.generate(PROMPT, params)[0].outputs
    assert choice.token_ids == [70]
    assert choice.text == ""
    assert choice.finish_reason == "stop"
    assert choice.stop_reason == 70


def test_logprobs_are_the_models_own(llm, tiny):
    params = SamplingParams(max_tokens=1, logprobs=3, temperature=0.2, logit_bias={9: 100})
    [entry] = llm.generate(PROMPT, params)[0].outputs[0].logprobs
    expected = judged_logits(tiny, PROMPT)[-1].log_softmax(-1)
    assert [(token, each.rank) for token, each in entry.items()] == [
        (9, None),
        *zip(expected.topk(3)[1].tolist(), [1, 2, 3], strict=True),
    ]
    assert [each.logprob for each in entry.values()] == pytest.approx(
        expected[list(entry)].tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": math.nan},
        {"temperature": "1"},
        {"top_p": 1.5},
        {"n": 100_000_000},
        {"n": True},
        {"max_tokens": -1},
        {"max_tokens": 1024},
        {"min_tokens": 2000},
        {"stop": ""},
        {"logit_bias": {VOCAB: 1}},
        {"logit_bias": {1: math.inf}},
        {"stop_token_ids": [VOCAB]},
        {"logprobs": 101},
        {"priority": "URGENT"},
    ],
)
def test_a_bad_parameter_is_refused_by_name(llm, params):
    with pytest.raises(RequestError) as refusal:
        tokens(llm, **params)
    assert refusal.value.field in params
