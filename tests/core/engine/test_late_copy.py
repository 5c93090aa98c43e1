"""The quantized copy that is built after serving begins."""

import shutil
import threading
import time
from contextlib import contextmanager
from unittest import mock

from xllm import LLM, SamplingParams, startup
from xllm.engine.speculation.speculator import Speculator
from xllm.worker.late_weights import LateWeights

SETTINGS = {"device": "cpu", "speculative_algorithm": "quantized", "max_cache_size": 2**22}
PARAMS = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)


def wait_until_built(llm):
    deadline = time.monotonic() + 100
    while llm.stats().device.building_draft:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def endless_building():
    """Within this, building a matrix takes a moment and gets nowhere."""
    held = threading.Event()
    held.set()
    build_next = LateWeights.build_next

    def build_unless_held(late):
        return time.sleep(0.001) if held.is_set() else build_next(late)

    with mock.patch.object(LateWeights, "build_next", build_unless_held):
        yield
    held.clear()


def drafted(llm):
    return llm.stats().device.draft_tokens["quantized"]


def test_requests_are_served_while_it_is_built_and_get_the_same_reply_afterwards(tiny):
    with endless_building():
        llm = LLM(tiny, **SETTINGS)
        [before] = llm.generate([5, 6], PARAMS)
        assert llm.stats().device.building_draft
        assert not drafted(llm)

    with llm:
        wait_until_built(llm)
        [after] = llm.generate([5, 6], PARAMS)
        assert drafted(llm)
        assert after.outputs == before.outputs


def test_closing_does_not_wait_for_it(tiny):
    before = set(threading.enumerate())
    with endless_building():
        LLM(tiny, **SETTINGS).close()
        assert "xllm-engine" not in [each.name for each in set(threading.enumerate()) - before]


def test_the_engine_does_without_it_if_the_checkpoint_has_gone(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    with endless_building():
        llm = LLM(model, **SETTINGS)
        [before] = llm.generate([5, 6], PARAMS)
        shutil.rmtree(model)

    with llm:
        wait_until_built(llm)
        [after] = llm.generate([5, 6], PARAMS)
        assert not drafted(llm)
        assert after.outputs == before.outputs


def test_ranks_build_it_together(tiny, monkeypatch):
    def always_drafting(**settings):
        """The setting that asks for this would also have the copy built before serving."""
        return Speculator(**settings | {"adaptive": False})

    monkeypatch.setattr(startup, "Speculator", always_drafting)
    with LLM(tiny, tp_size=2, quantization="int8", **SETTINGS) as llm:
        wait_until_built(llm)
        llm.generate([5, 6], PARAMS)
        stats = llm.stats().device

    assert stats.accepted_tokens["quantized"]
    assert not stats.eager_steps["capture_failed"]
