"""An engine in its own process, against the same engine on a thread."""

import base64
import io
import os
import signal
from fractions import Fraction

import numpy as np
import psutil
import pytest
from attrs import evolve
from PIL import Image
from structlog.testing import capture_logs

from support.servers import is_alive, until
from support.vision import write_vision_checkpoint
from xllm import LLM, RequestError, SamplingParams
from xllm.errors import BackendError, ConfigError, GenerationError

SETTINGS = {
    "device": "cpu",
    "max_cache_size": 2**23,
    "reasoning_parser": "think",
    "speculative_algorithm": "lookup",
    "max_image_memory": 1,
}
SEEDED = SamplingParams(seed=2**64 - 1, max_tokens=12, logprobs=2)
TOOLS = [{"type": "function", "function": {"name": "find"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def on_thread(folder):
    with LLM(folder, **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def in_process(folder):
    with LLM(folder, engine_mode="process", **SETTINGS) as llm:
        yield llm


def say(*content):
    return [{"role": "user", "content": [{"type": "text", "text": "Look."}, *content]}]


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (60, 90, 3), np.uint8)
    return {"type": "image", "image": Image.fromarray(pixels)}


def cut_off_picture():
    file = io.BytesIO()
    picture(0)["image"].save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()[:2000]).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def complete(**params):
    return lambda llm: llm.generate(["a b a b a b a", "c"], evolve(SEEDED, **params))


def chat(messages, options=None, **params):
    return lambda llm: llm.chat(messages, evolve(SEEDED, **params), **options or {})


CALLS = {
    "scores": complete(n=3, prompt_logprobs=1),
    "penalties": complete(repetition_penalty=1.3, logit_bias={9: 4}, stop_token_ids=[7]),
    "drafts": complete(temperature=0, logit_bias={9: 100}),
    "stop strings": complete(stop=["e", "\ud800"], n=2, max_tokens=99),
    "odd numbers": complete(
        temperature=Fraction(1, 2), top_k=np.int64(5), logit_bias={np.int32(9): np.float32(2)}
    ),
    "odd salt": complete(cache_salt="\ud800"),
    "huge limit": complete(max_tokens=10**30, clamp_max_tokens=True, regex="[ab]{3}"),
    "schema": complete(json_schema={"type": "array", "items": {"type": "boolean"}}),
    "budget": chat(say(), thinking_token_budget=10**30),
    "forced call": chat(say(), {"tools": TOOLS, "tool_choice": "required"}, max_tokens=5),
    "images": chat([say(picture(1), picture(2)), say(picture(3)), say(picture(1))]),
}


@pytest.mark.parametrize("name", CALLS)
def test_seeded_replies_have_the_same_bits(on_thread, in_process, name):
    expected = CALLS[name](on_thread)
    got = CALLS[name](in_process)

    assert [each.outputs for each in got] == [each.outputs for each in expected]
    assert [each.prompt_logprobs for each in got] == [each.prompt_logprobs for each in expected]


@pytest.mark.parametrize(
    "call", [complete(regex="("), complete(grammar="\ud800"), chat(say(cut_off_picture()))]
)
def test_a_request_is_refused_in_the_same_words(on_thread, in_process, call):
    with pytest.raises(RequestError) as expected:
        call(on_thread)
    with pytest.raises(RequestError) as got:
        call(in_process)
    assert got.value.args == expected.value.args


def test_the_frontend_knows_the_same_of_both(on_thread, in_process):
    info = in_process.engine.info
    assert evolve(info, config=on_thread.config) == on_thread.engine.info
    assert info.config == evolve(on_thread.config, engine_mode="process", device="cpu:0")
    with pytest.raises(BackendError, match="another process"):
        _ = in_process.backend


def test_an_abort_frees_the_pages_and_the_stats_show_it(in_process):
    deltas = in_process.stream("a", SamplingParams(n=64, ignore_eos=True))
    next(deltas)
    assert in_process.stats().used_pages

    deltas.close()
    until(lambda: not in_process.stats().used_pages)
    assert in_process.stats().device.stream_waits
    assert in_process.stats().memory.total


def test_the_engine_lets_go_of_what_was_never_submitted(on_thread):
    service = on_thread.internals
    stream = on_thread.stream_chat(say(picture(4)), SamplingParams(regex="a+"))
    assert len(service._held_constraints) == 1
    assert len(service._held_images) == 1

    del stream
    assert not service._held_constraints
    assert not service._held_images


def test_a_frozen_process_counts_as_hung_and_closing_leaves_nothing(in_process):
    """The last test of this engine."""
    engine = psutil.Process(in_process.engine.pid)
    family = [engine, *engine.children()]
    deltas = in_process.stream("a", SamplingParams(n=64, ignore_eos=True))
    next(deltas)
    os.kill(engine.pid, signal.SIGSTOP)

    assert "hung" in until(lambda: in_process.failure(step_timeout=0.1))
    with pytest.raises(GenerationError, match="hung"):
        list(deltas)
    in_process.close()
    until(lambda: not any(map(is_alive, family)))
    assert in_process.stats().total_pages


def test_embeddings_on_two_ranks_with_logs_until_the_engine_is_killed(tiny):
    settings = {"device": "reference", "backend": "embedding", "max_cache_size": 2**22}
    with LLM(tiny, **settings) as llm:
        [expected] = llm.embed("a b c")

    with capture_logs() as lines, LLM(tiny, engine_mode="process", tp_size=2, **settings) as llm:
        engine = psutil.Process(llm.engine.pid)
        family = [engine, *engine.children()]
        assert llm.embed("a b c") == [pytest.approx(expected, abs=1e-5)]

        engine.kill()
        assert "ended by signal 9" in until(llm.failure)
        with pytest.raises(GenerationError, match="signal 9"):
            llm.embed("a")
    assert len(family) == 2
    until(lambda: not any(map(is_alive, family)))
    assert [line["tp_size"] for line in lines if line["event"] == "model loaded"] == [2]


def test_a_start_up_error_keeps_its_class_and_its_words(tiny):
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match=r"^max_cache_size is 1 bytes, but the least is \d+$"):
        LLM(tiny, device="reference", engine_mode="process", max_cache_size=1)
    assert set(psutil.Process().children()) <= set(before)
