"""Compiling on spare cores during the first start."""

import errno
import subprocess
import threading
import time
from types import SimpleNamespace

import numba
import pytest
import torch

from support.checkpoints import write_checkpoint
from xllm import LLM, EngineConfig, SamplingParams, startup
from xllm.backend import DiskCache, MemoryInfo
from xllm_cpu import CpuOptions, launcher, precompilers, xllm_prepare
from xllm_cpu.hooks import CpuHooks
from xllm_cpu.jit import compiler
from xllm_cpu.jit.atomics import write
from xllm_cpu.precompilers import running_precompilers, start_precompilers
from xllm_cpu.rehearsal import rehearse


def store_seven(address):
    write(address, 0, 7)


KEY = compiler._key(store_seven, (numba.int64,), ())


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, on a machine with memory to spare."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(precompilers, "host_memory", lambda: MemoryInfo(free=1 << 40))
    return tmp_path


@pytest.fixture
def compiled(monkeypatch):
    """The functions that this process compiles."""
    bodies = []
    object_code = compiler.object_code

    def recording(body, *types):
        bodies.append(body)
        return object_code(body, *types)

    monkeypatch.setattr(compiler, "object_code", recording)
    return bodies


def test_the_kernels_that_are_rehearsed_are_those_that_an_engine_needs(tmp_path, monkeypatch):
    rehearsed = set()
    needed = set()
    compile_kernel = launcher._compile

    def recording(kernel, kinds):
        needed.add((kernel, tuple(map(launcher._numba_type, kinds))))
        return compile_kernel(kernel, kinds)

    monkeypatch.setattr(launcher, "_compile", recording)
    monkeypatch.setattr(
        launcher, "precompile", lambda kernel, _, in_memory: rehearsed.add((kernel, in_memory))
    )
    folder = write_checkpoint(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True)
    with LLM(
        folder,
        device="cpu",
        speculative_algorithm="quantized",
        enable_adaptive_speculation=False,
        max_cache_size=2**22,
        plugin_options={"cpu": {"threads": 2}},
    ) as llm:
        llm.generate([5, 6], SamplingParams(max_tokens=8, ignore_eos=True))
    has_loaded = threading.Event()
    has_loaded.set()
    rehearse(torch.bfloat16, 0, has_loaded)

    assert rehearsed == needed


@pytest.mark.parametrize(("number", "first"), [(0, "_scale_add"), (1, "attend")])
def test_the_order_keeps_out_of_the_engines_way(monkeypatch, number, first):
    order = []
    has_loaded = SimpleNamespace(wait=lambda seconds: order.append("pause"))
    monkeypatch.setattr(
        launcher, "precompile", lambda kernel, _, in_memory: order.append(kernel.__name__)
    )
    rehearse(torch.bfloat16, number, has_loaded)

    assert order[0] == first
    assert order.index("_sample") < order.index("_project") < order.index("fill_plan")
    assert order.index("fill_plan") < order.index("pause") < order.index("_quantize")


def test_a_precompiler_fills_the_cache_and_exits_when_the_engines_process_does(cold):
    [precompiler] = start_precompilers("bfloat16", spare_cores=1)
    [mark] = cold.glob("xllm/cpu/*/*")
    deadline = time.monotonic() + 200
    while not any(path != mark and not path.suffix for path in mark.parent.iterdir()):
        assert precompiler.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.05)

    precompiler.process.stdin.close()
    precompiler.join()

    assert precompiler.process.returncode == 0
    assert len(list(mark.parent.iterdir())) < 10  # it did not go on to the end


def test_only_the_first_engine_has_precompilers_and_they_end_with_it(cold):
    first = CpuHooks(launcher.Launcher(threads=3))
    xllm_prepare(CpuOptions(threads=3), "float32")
    xllm_prepare(CpuOptions(threads=3), "float32")
    started = running_precompilers()
    first.xllm_shutdown()

    assert len(started) == 2
    assert all(each.process.returncode is not None for each in started)
    assert running_precompilers() == []


def test_they_start_before_the_tokenizer_loads(tiny, monkeypatch):
    events = []
    monkeypatch.setattr(
        precompilers, "start_precompilers", lambda dtype, spare_cores: events.append(dtype)
    )
    load = startup.load_tokenizer

    def load_tokenizer(*arguments, **options):
        events.append("tokenizer")
        return load(*arguments, **options)

    monkeypatch.setattr(startup, "load_tokenizer", load_tokenizer)
    startup.prepare(EngineConfig(model=str(tiny), device="cpu", dtype="bfloat16"))

    assert events == ["bfloat16", "tokenizer"]


def test_there_are_none_without_a_spare_core(cold):
    assert start_precompilers("bfloat16", spare_cores=0) == []


def test_there_are_none_without_spare_memory(cold, monkeypatch):
    monkeypatch.setattr(precompilers, "host_memory", lambda: MemoryInfo(free=1 << 30))

    assert start_precompilers("bfloat16", spare_cores=1) == []


def test_there_are_none_if_the_cache_cannot_be_written(cold):
    (cold / "xllm").touch()

    assert start_precompilers("bfloat16", spare_cores=1) == []


def test_there_are_none_if_no_process_can_start(cold, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    monkeypatch.setattr(subprocess, "Popen", refuse)

    assert start_precompilers("bfloat16", spare_cores=1) == []


def test_a_kernel_that_another_is_compiling_is_waited_for(cold, compiled):
    engine = threading.Thread(target=compiler.native.__wrapped__, args=(store_seven, numba.int64))
    code = compiler.object_code(store_seven, (numba.int64,), ())
    compiled.clear()
    with compiler._disk_cache.claim(KEY, patience=0):
        engine.start()
        engine.join(0.3)
        compiler._disk_cache.write(KEY, code)
    engine.join()

    assert compiled == []


def test_a_kernel_that_another_never_finishes_is_compiled_after_all(cold, compiled, monkeypatch):
    monkeypatch.setattr(compiler, "_PATIENCE_SECONDS", 0.1)
    engine = threading.Thread(target=compiler.native.__wrapped__, args=(store_seven, numba.int64))
    with compiler._disk_cache.claim(KEY, patience=0):
        engine.start()
        engine.join()

    assert compiled == [store_seven]


def test_a_precompiler_skips_a_kernel_that_another_is_compiling(cold, compiled):
    other = threading.Thread(target=compiler.precompile, args=(store_seven, numba.int64))
    with compiler._disk_cache.claim(KEY, patience=0):
        other.start()
        other.join()

    assert compiled == []


def test_the_file_that_a_killed_process_leaves_is_no_claim(cold):
    cache = DiskCache("cpu", "1")
    with cache.claim("norm", patience=0):
        [lock] = cold.rglob("*.lock")
    lock.touch()

    with cache.claim("norm", patience=0) as is_claimed:
        assert is_claimed
