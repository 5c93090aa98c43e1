"""Sampling parameters, judged by Transformers."""

import math
from collections import Counter

import pytest
import torch
from transformers import generation

from support.checkpoints import EOS, VOCAB, judged_logits
from support.rig import Rig
from xllm import RequestError, SamplingParams
from xllm.engine.sampling import SampleRow, SamplingState, look_ahead, sample_batch

PROMPT = [5, 300, 301, 40, 300]
WARPERS = {
    "temperature": generation.TemperatureLogitsWarper,
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}


def tokens(llm, **params):
    """The tokens of each choice."""
    [output] = llm.generate(PROMPT, SamplingParams(**params))
    return [choice.token_ids for choice in output.outputs]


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
    for name, value in params.items():
        logits = WARPERS[name](value)(None, logits)

    counts = Counter()
    for seed in range(8):
        counts.update(token for [token] in tokens(llm, max_tokens=1, n=128, seed=seed, **params))

    for token, probability in enumerate(logits.softmax(-1)[0].tolist()):
        expected = counts.total() * probability
        tolerance = 4 * math.sqrt(expected) + 2 if expected else 0
        assert abs(counts[token] - expected) <= tolerance


def test_penalties_and_bias_are_applied_as_defined(llm, tiny):
    params = {
        "repetition_penalty": 1.4,
        "frequency_penalty": 0.6,
        "presence_penalty": -0.5,
        "logit_bias": {300: 4.0, 77: 5.0, 78: -100},
    }
    [reply] = tokens(llm, temperature=0, max_tokens=24, ignore_eos=True, **params)
    assert reply.count(77) > 1

    penalize_repeats = generation.RepetitionPenaltyLogitsProcessor(params["repetition_penalty"])
    for index, token in enumerate(reply):
        seen = PROMPT + reply[:index]
        [logits] = penalize_repeats(torch.tensor([seen]), judged_logits(tiny, seen)[-1:])
        for other, count in Counter(reply[:index]).items():
            logits[other] -= params["frequency_penalty"] * count + params["presence_penalty"]
        for other, shift in params["logit_bias"].items():
            logits[other] += shift
        assert token == logits.argmax()


def test_looking_ahead_gives_later_noise_with_the_same_edits_and_no_mask():
    request = Rig().request([1, 2], 9, seed=3, temperature=0.5, logit_bias={7: 1.0, 8: -1.0})
    state = SamplingState(request, 0)
    masked = SampleRow(-1, -1, mask=b"\xff" * 4)
    batch = sample_batch([masked, state.row()])

    ahead = look_ahead(batch, rows=[0, 0, 1, 1], distances=[0, 1, 0, 2])
    expected = sample_batch([state.row(), state.after(4).after(5).row()])
    assert ahead.key[2:].tolist() == expected.key.tolist()
    assert ahead.temperature.tolist() == [0, 0, 0.5, 0.5]
    assert ahead.edit_starts.tolist() == [0, 0, 0, 2, 4]
    assert ahead.edit_tokens.tolist() == expected.edit_tokens.tolist()
    assert ahead.edit_shifts.tolist() == expected.edit_shifts.tolist()
    assert ahead.mask_rows.tolist() == [0, -1, -1, -1]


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
    likeliest = expected.topk(3).indices.tolist()

    assert list(entry) == [9, *likeliest]
    assert [each.rank for each in entry.values()] == [None, 1, 2, 3]
    logprobs = [each.logprob for each in entry.values()]
    assert logprobs == pytest.approx(expected[list(entry)].tolist(), abs=1e-4)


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
