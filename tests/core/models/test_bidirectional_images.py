"""Gemma's images, whose tokens see each other, so that no step may split them."""

import pytest

from support.checkpoints import chosen
from support.ranks import as_threads
from support.vision import ask, judged, picture, write_vision_checkpoint
from xllm import LLM, SamplingParams
from xllm.errors import ConfigError
from xllm.models.checkpoint import Checkpoint

PARAMS = SamplingParams(seed=0, max_tokens=6, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("gemma3"), "gemma3")


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_larger_gemma4_models_match_with_images_longer_than_their_window(tmp_path, device):
    write_vision_checkpoint(tmp_path, "gemma4", use_bidirectional_attention="vision")
    llm = LLM(tmp_path, device=device, max_tokens_per_batch=70, max_cache_size=2**22)
    images = [picture(seed) for seed in range(4)]

    [output] = llm.chat(ask(*images), SamplingParams(max_tokens=0, prompt_logprobs=0))

    tokens = output.prompt_token_ids
    got = chosen(tokens[1:], output.prompt_logprobs[1:])
    assert got == pytest.approx(judged(tmp_path, "gemma4", tokens, images), abs=1e-3)


def test_a_crowd_in_a_small_cache_and_small_steps_gets_the_same_bits(gemma3):
    chats = [ask(picture(seed % 3), picture(9), text="Why? " * seed) for seed in range(8)]
    roomy = LLM(gemma3, device="cpu", enable_prefix_cache=False, max_cache_size=2**23)
    tight = LLM(gemma3, device="cpu", max_tokens_per_batch=17, max_cache_size=2**17)

    expected = [output.outputs for output in roomy.chat(chats, PARAMS)]

    assert [output.outputs for output in tight.chat(chats, PARAMS)] == expected
    assert tight.stats().device.eager_steps.total() == 0


def test_a_step_that_cannot_hold_an_image_is_refused_at_the_start(gemma3):
    with pytest.raises(ConfigError, match="16 tokens in one step"):
        LLM(gemma3, device="reference", max_tokens_per_batch=15)


def test_a_backend_without_such_attention_serves_text_unless_asked_for_images(gemma3):
    assert Checkpoint(str(gemma3), features=frozenset()).kind == "llm"
    assert Checkpoint(str(gemma3), "vlm", features=frozenset()).kind == "vlm"


def test_two_ranks_match(gemma3):
    images = [picture(1)]
    with as_threads(gemma3, 2, device="cpu", max_tokens_per_batch=20) as llm:
        [output] = llm.chat(ask(*images), SamplingParams(max_tokens=0, prompt_logprobs=0))

    tokens = output.prompt_token_ids
    got = chosen(tokens[1:], output.prompt_logprobs[1:])
    assert got == pytest.approx(judged(gemma3, "gemma3", tokens, images), abs=1e-3)
