"""The backend's memory and threads, when an engine is closed and when the process forks."""

import gc
import multiprocessing
import sys
import threading
import weakref

import pytest
import torch

from xllm import LLM, SamplingParams
from xllm_cpu import CpuOptions, memory, pool
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.launcher import Launcher


def test_weights_cache_and_graphs_are_unmapped_while_the_backend_lives(tiny, monkeypatch):
    mappings = weakref.WeakSet()
    map_memory = memory._map

    def map_and_watch(size, huge_pages):
        mapping = map_memory(size, huge_pages)
        mappings.add(mapping)
        return mapping

    monkeypatch.setattr(memory, "_map", map_and_watch)
    with LLM(tiny, device="cpu") as llm:
        backend = llm.backend
        llm.generate(["a" * 50, "b"], SamplingParams(max_tokens=3))
        assert len(mappings) >= 3

    del llm
    gc.collect()
    assert len(mappings) == 0
    assert backend.name == "cpu"


def test_closing_ends_the_threads_that_the_option_asks_for(tiny):
    before = set(threading.enumerate())
    with LLM(tiny, device="cpu", plugin_options={"cpu": {"threads": 3}}) as llm:
        llm.generate("a", SamplingParams(max_tokens=1))
        started = set(threading.enumerate()) - before
        workers = [thread for thread in started if thread.name.startswith("xllm-cpu")]

    assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.parametrize("threads", [0, -1, 2.5, "4", True, 10**6])
def test_a_bad_number_of_threads_is_refused(threads):
    with pytest.raises(ValueError, match="threads must be from 1 to 1024"):
        CpuOptions(threads=threads)


def test_the_workers_end_with_their_pool():
    launch = Launcher(threads=3)
    workers = launch.pool._workers
    assert [worker.is_alive() for worker in workers] == [True, True]

    del launch
    assert [worker.is_alive() for worker in workers] == [False, False]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_forked_while_a_worker_is_busy_does_not_wait_for_it():
    launch = Launcher(threads=2)
    x = torch.ones(64, 8)
    scale_add(launch, x, x, 2.0)
    first_stretch = memory.LINE_WORDS
    launch.pool._control[first_stretch + pool._NEXT_TICKET] += 1000  # tasks that nobody will finish

    def child():
        scale_add(launch, x, x, 3.0)
        sys.exit(0 if x.tolist() == [[6] * 8] * 64 else 1)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
