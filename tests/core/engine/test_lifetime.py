"""Closing an engine, and the memory of the machine that it runs on."""

import gc
import sys
import weakref

import pytest

from support.servers import until
from xllm import LLM, SamplingParams
from xllm.engine import loop
from xllm.errors import GenerationError

SHORT = SamplingParams(max_tokens=3, ignore_eos=True)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_closing_frees_the_weights_the_cache_and_the_graphs(tiny, device):
    llm = LLM(tiny, device=device, draft_model=tiny, max_cache_size=2**22)
    deltas = llm.stream("a", SamplingParams(ignore_eos=True))
    next(deltas)
    runner = llm.internals.loop.engine._executor.runner.model
    held = [runner, runner.model, runner.caches[0], *runner.model.modules()]
    references = list(map(weakref.ref, held))
    del runner, held

    llm.close()
    assert [reference() for reference in references if reference() is not None] == []
    deltas.close()


def test_a_closed_model_says_so_and_still_reports(order, tiny):
    llm = LLM(tiny, device="puppet")
    order("slow")
    deltas = llm.stream("a", SamplingParams(ignore_eos=True))
    next(deltas)
    llm.close()

    assert llm.failure() == "the engine is closed"
    assert llm.stats().running == 0
    assert llm.stats().used_pages == 0
    assert llm.backend.memory_info().free
    for call in (lambda: list(deltas), lambda: llm.generate("a"), lambda: llm.embed("a")):
        with pytest.raises(GenerationError, match="closed"):
            call()


def test_closing_does_not_wait_for_a_hung_device(order, tiny, monkeypatch):
    monkeypatch.setattr(loop, "CLOSE_SECONDS", 0.1)
    llm = LLM(tiny, device="puppet")
    order("slow")
    deltas = llm.stream("a", SamplingParams(ignore_eos=True))
    next(deltas)
    order("hang")
    until(lambda: "wait" in sys._current_frames()[llm.internals.loop.thread.ident].f_code.co_name)

    llm.close()
    with pytest.raises(GenerationError, match="closed"):
        list(deltas)
    order("")
    llm.internals.loop.thread.join()


def test_the_default_cache_stops_growing_when_another_program_takes_the_memory(install, tiny):
    plugin = "free = 2**30\n@hookimpl\ndef xllm_memory_info(): return MemoryInfo(free, 2**30)"
    install("acme", plugin)
    with LLM(tiny, device="acme") as llm:
        [pool] = llm.internals.scheduler.cache.pools
        pool.capacity = 8  # as if the pages that it has been granted so far were few
        sys.modules["plugin_acme"].free = 2**20
        assert all(llm.generate([first] * 100, SHORT)[0].finished for first in range(5, 9))
        with pytest.raises(GenerationError, match="too little free memory"):
            llm.generate([5] * 200, SHORT)
        assert pool.capacity == 8

        sys.modules["plugin_acme"].free = 2**30
        assert llm.generate([5] * 200, SHORT)[0].finished
