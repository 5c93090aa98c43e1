"""Beam search, judged by Transformers."""

import pytest
import torch

from support.adapters import base_model, train
from support.checkpoints import END_OF_TURN, EOS, judge
from support.families import write_family
from support.vision import ask, picture, write_vision_checkpoint
from xllm import LLM, BeamSearchParams, RequestError, SamplingParams

PROMPT = list(range(30, 71))
ITEMS = ["the value", "the values", "this expression", "following", "object", "the", "</s>", "é"]


def judged(model, width, length, stops=(), prompt=PROMPT, **options):
    ends = [EOS, END_OF_TURN, *stops]
    rows = model.generate(
        input_ids=torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=length,
        eos_token_id=ends,
        pad_token_id=EOS,
        do_sample=False,
        **options,
    )
    beams = rows[:, len(prompt) :].tolist()
    lengths = [next((i for i, t in enumerate(beam, 1) if t in ends), length) for beam in beams]
    return [beam[:end] for beam, end in zip(beams, lengths, strict=True)]


def searched(llm, *arguments, lora=None, **options):
    [output] = llm.beam_search(PROMPT, BeamSearchParams(*arguments, **options), lora_request=lora)
    return [beam.token_ids for beam in output.sequences]


@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -0.5])
def test_beams_that_end_early_equal_transformers(llm, tiny, length_penalty):
    stops = list(range(100, 160))
    beams = searched(llm, 5, 12, stop_token_ids=stops, length_penalty=length_penalty)
    assert beams == judged(judge(str(tiny)), 5, 12, stops, length_penalty=length_penalty)
    assert (min(map(len, beams)) < 12) == (length_penalty < 2)


def test_penalties_and_min_tokens_equal_transformers(llm, tiny):
    stops = list(range(100, 300))
    beams = searched(llm, 3, 9, stop_token_ids=stops, repetition_penalty=1.4, min_tokens=4)
    assert beams == judged(judge(str(tiny)), 3, 9, stops, repetition_penalty=1.4, min_new_tokens=4)


def test_one_beam_is_greedy_and_has_its_logprobs(llm):
    shared = {"logprobs": 2, "prompt_logprobs": 1}
    [searching] = llm.beam_search(PROMPT, BeamSearchParams(1, 5, **shared))
    [greedy] = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=5, **shared))
    [beam] = searching.outputs
    assert beam.text == greedy.outputs[0].text
    assert beam.finish_reason == "length"
    assert beam.cumulative_logprob == pytest.approx(greedy.outputs[0].cumulative_logprob, abs=1e-4)
    assert list(map(list, beam.logprobs)) == list(map(list, greedy.outputs[0].logprobs))
    assert len(searching.prompt_logprobs) == len(PROMPT)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2"])
def test_recurrent_and_windowed_models(tmp_path, family):
    folder = write_family(tmp_path, family)
    with LLM(folder, device="reference", max_cache_size=2**24, block_size=16) as llm:
        assert searched(llm, 3, 10) == judged(judge(str(folder)), 3, 10)


def test_two_ranks_in_the_engines_own_process(llm, tiny):
    settings = {"engine_mode": "process", "tp_size": 2, "enable_schedule_overlap": True}
    with LLM(tiny, device="reference", max_cache_size=2**24, **settings) as other:
        assert searched(other, 3, 9, choice=ITEMS) == searched(llm, 3, 9, choice=ITEMS)


def test_every_beam_sees_the_image(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "qwen2_5_vl")
    question = ask(picture(0))
    with LLM(folder, device="reference", max_cache_size=2**24) as llm:
        [searching] = llm.chat(question, BeamSearchParams(3, 3, ignore_eos=True))
        for beam in searching.outputs:
            bias = {beam.token_ids[0]: 100}
            params = SamplingParams(temperature=0, max_tokens=2, logit_bias=bias, logprobs=20)
            [alone] = llm.chat(question, params)[0].outputs
            second = beam.token_ids[1]
            expected = alone.logprobs[1][second].logprob
            assert beam.logprobs[1][second].logprob == pytest.approx(expected, abs=1e-4)


def test_an_adapter(tiny, tmp_path):
    adapted = train(base_model(tiny), tmp_path)
    settings = {"enable_lora": True, "lora_modules": {"own": str(tmp_path)}}
    with LLM(tiny, device="reference", max_cache_size=2**24, **settings) as llm:
        assert searched(llm, 3, 6, lora="own") == judged(adapted, 3, 6)


def test_a_catalogue_gives_each_item_once_and_the_likeliest_first(llm):
    [output] = llm.beam_search(PROMPT, BeamSearchParams(12, 20, choice=ITEMS, length_penalty=0))
    logprobs = [beam.cumulative_logprob for beam in output.outputs]
    assert sorted(beam.text for beam in output.outputs) == sorted(ITEMS)
    assert logprobs == sorted(logprobs, reverse=True)


def test_a_catalogue_equals_transformers_with_a_trie(llm, tiny):
    items = [f"{first} {second}" for first in ITEMS[:6] for second in ITEMS[:6]]
    spelt = [[*llm.tokenizer.encode(item, "choice", False), EOS] for item in items]

    def allowed(_, row):
        written = row[len(PROMPT) :].tolist()
        ahead = [each[len(written) :] for each in spelt if each[: len(written)] == written]
        return [each[0] for each in ahead if each] or [EOS]

    beams = searched(llm, 4, 30, choice=items, logit_bias={END_OF_TURN: -100})
    assert beams == judged(judge(str(tiny)), 4, 30, prefix_allowed_tokens_fn=allowed)


def test_every_beam_follows_a_grammar(llm):
    [output] = llm.beam_search(PROMPT, BeamSearchParams(4, 8, regex=r"\d\d"))
    assert [beam.text.isdigit() and len(beam.text) for beam in output.outputs] == [2] * 4


@pytest.mark.parametrize(
    ("field", "given"),
    [
        ("beam_width", {"beam_width": 129}),
        ("n", {"beam_width": 2, "n": 3}),
        ("stop", {"beam_width": 2, "stop": "a"}),
        ("max_tokens", {"beam_width": 2, "max_tokens": 0}),
        ("length_penalty", {"length_penalty": 2}),
    ],
)
def test_what_a_search_cannot_do_is_refused(field, given):
    with pytest.raises(RequestError, match=f"^{field}: "):
        SamplingParams(**given)
