"""Sleep, waking and new weights, in Python."""

import shutil
import weakref

import pytest

from support.checkpoints import PROSE, write_checkpoint, write_retrained
from xllm import LLM, SamplingParams
from xllm.errors import CheckpointError, GenerationError

SEEDED = SamplingParams(seed=1, max_tokens=8, logprobs=0)


def load(model, device="reference", **settings):
    return LLM(model, device=device, max_cache_size=2**22, enable_self_check=False, **settings)


def reply(llm, params=SEEDED):
    [output] = llm.generate(PROSE[:200], params)
    return output


@pytest.fixture(scope="module")
def newer(tiny, tmp_path_factory):
    return write_retrained(tiny, tmp_path_factory.mktemp("weights") / "newer")


def test_sleep_frees_the_engine_and_waking_gives_the_same_reply(tiny):
    with load(tiny) as llm:
        before = reply(llm)
        engine = weakref.ref(llm.internals.loop.engine)
        llm.sleep()
        assert llm.is_sleeping
        assert engine() is None
        with pytest.raises(GenerationError, match="asleep"):
            reply(llm)

        llm.wake_up()
        assert reply(llm).outputs == before.outputs


def test_a_stream_that_has_begun_is_finished_before_sleep(tiny):
    with load(tiny) as llm:
        expected = reply(llm).outputs[0].text
        stream = llm.stream(PROSE[:200], SEEDED)
        first = next(stream)
        llm.sleep()
        assert first.text + "".join(delta.text for delta in stream) == expected


def test_a_stream_that_has_not_begun_is_not_run_by_the_next_engine(tiny):
    with load(tiny) as llm:
        stream = llm.stream("a", SamplingParams(choice=["b"]))
        llm.sleep()
        llm.wake_up()
        with pytest.raises(GenerationError, match="reloaded"):
            next(stream)


@pytest.mark.parametrize(
    "settings", [{}, {"engine_mode": "process"}, {"tp_size": 2}], ids=["thread", "process", "ranks"]
)
def test_new_weights_answer_and_no_cached_page_is_left(tiny, newer, settings):
    with load(newer, tokenizer=tiny) as fresh:
        [expected] = reply(fresh).outputs
    with load(tiny, **settings) as llm:
        [before] = reply(llm).outputs
        llm.update_weights(newer)
        after = reply(llm)
    assert after.usage.num_cached_tokens == 0
    assert after.outputs[0].token_ids == expected.token_ids
    assert after.outputs[0].token_ids != before.token_ids


def test_weights_that_are_overwritten_in_place_are_read_again(tiny, newer, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with load(folder) as llm:
        before = reply(llm).outputs
        llm.sleep()
        shutil.copy(newer / "model.safetensors", folder)
        llm.update_weights(folder)
        assert reply(llm).outputs != before


def test_the_old_weights_stay_if_the_new_cannot_be_loaded(tiny, newer, tmp_path):
    cut_short = shutil.copytree(newer, tmp_path / "cut")
    (cut_short / "model.safetensors").write_bytes(b"12")
    other = write_checkpoint(tmp_path / "other", vocab_size=999)

    with load(tiny) as llm:
        before = reply(llm).outputs
        with pytest.raises(CheckpointError, match=r"model\.safetensors"):
            llm.update_weights(cut_short)
        with pytest.raises(CheckpointError, match="with 999 tokens"):
            llm.update_weights(other)
        assert reply(llm).outputs == before


def test_unseeded_requests_do_not_repeat_after_waking(tiny):
    unseeded = SamplingParams(max_tokens=8)
    with load(tiny, random_seed=0) as llm:
        first = reply(llm, unseeded).outputs
        llm.sleep()
        llm.wake_up()
        assert reply(llm, unseeded).outputs != first


def test_a_closed_model_does_not_wake(tiny):
    llm = load(tiny, asleep=True)
    llm.close()
    with pytest.raises(GenerationError, match="closed"):
        llm.wake_up()
