"""Every variant compiles and fits each architecture, and none is left for a live request."""

import json
import os
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from support.accelerators import on_hardware
from support.families import write_family
from xllm import LLM, SamplingParams

SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
"""The most that a program may have, by compute capability."""
MOST_INSTRUCTIONS_PER_WEIGHT = {
    "int4": 4.6,
    "mxfp4": 5.6,
    "int8": 6.8,
    "fp8": 6.2,
    "native_fp8": 2.2,
}

TARGETS = [(architecture, "bfloat16") for architecture in SHARED_MEMORY_KB]
"""Each takes a minute."""
if os.environ.get("XLLM_COMPILE_ALL"):
    TARGETS = list(product(SHARED_MEMORY_KB, ("bfloat16", "float16", "float32")))


def compiled(architecture, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(architecture), dtype]
    return [*map(json.loads, subprocess.check_output(command, env=environment).splitlines())]


@pytest.mark.parametrize(("architecture", "dtype"), TARGETS)
def test_every_variant_compiles_and_fits(architecture, dtype):
    for variant in compiled(architecture, dtype):
        multiplies = variant["kernel"] in ("attend", "attend_packed", "_matmul")
        assert variant["shared"] <= SHARED_MEMORY_KB[architecture] * 1024, variant
        assert variant["spilled"] == 0, variant
        assert not multiplies or variant["tensor_cores"] == (dtype != "float32"), variant

        if dtype == "bfloat16" and "instructions_per_weight" in variant:
            most = MOST_INSTRUCTIONS_PER_WEIGHT.get(variant["constants"]["FORMAT"], float("inf"))
            assert variant["instructions_per_weight"] <= most, variant


@pytest.mark.skipif(on_hardware("cuda"), reason="it watches the interpreter's launches")
def test_serving_needs_no_variant_that_warm_up_has_not_launched(device, tmp_path, monkeypatch):
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction, create_function_from_signature

    @cache
    def specializer(function):
        jit = JITFunction(function.fn, **function.kwargs)
        return create_function_from_signature(jit.signature, jit.params, CUDABackend)

    def run(function, *, grid, warmup, original=InterpretedFunction.run, **arguments):
        _, specialization, options = specializer(function)(**arguments)
        variants.add(repr((function.__name__, specialization, options)))
        original(function, grid=grid if is_serving else (0,), warmup=warmup, **arguments)

    variants = set()
    is_serving = False
    monkeypatch.setattr(InterpretedFunction, "run", run)
    model = write_family(tmp_path, "qwen3_moe")
    settings = {"max_tokens_per_batch": 64, "max_seqs_per_batch": 3, "max_cache_size": 2**23}
    settings |= {"enable_warm_up": True, "enable_self_check": False, "enable_graph": False}

    with LLM(model, device=device, quantization="int4", **settings) as llm:
        warm = set(variants)
        is_serving = True
        params = [
            SamplingParams(max_tokens=3, logprobs=1),
            SamplingParams(max_tokens=2, regex="[a-z]+"),
            SamplingParams(max_tokens=1, repetition_penalty=1.2),
        ]
        llm.generate([[3], [4] * 16, [5] * 50], params)

    assert len(warm) > 10
    assert variants == warm
