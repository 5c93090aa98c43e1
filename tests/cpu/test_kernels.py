"""The kernels against the reference backend and Transformers, on every register tile."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from attrs import evolve

from support.checkpoints import PROSE, REAL, logprob_errors, write_checkpoint
from xllm import LLM, conformance
from xllm.backend import AttentionSpec
from xllm.backend.active import Backend
from xllm.backend.discovery import discover
from xllm.engine.cache.tables import batch_layout

# Experts use the same tile as other projections, and it is slow to compile.
QUICK_CHECKS = sorted(conformance.CHECKS.keys() - {"grouped_matmul", "quantized"})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance(name, dtype):
    result = conformance.check("cpu", name, dtype=dtype)

    assert result.detail == ""
    assert result.status == "passed"


@pytest.mark.parametrize(
    ("tiles", "checks", "kind"), [("avx512", QUICK_CHECKS, "int4"), ("neon", [], "mxfp4")]
)
def test_other_processors_tiles_conform(tiles, checks, kind):
    """LLVM splits their vectors to fit whatever this CPU has."""
    program = f"""
from support.products import check_product
from xllm.backend import LinearSpec
from xllm.backend.discovery import discover, select
from xllm.conformance import check
from xllm.conformance.context import CheckContext
for name in {checks}:
    result = check("cpu", name)
    assert result.status == "passed", result
context = CheckContext(*select(discover(), "cpu"), "bfloat16", timed=False)
weight = context.data.quantized("{kind}", 32, 41, 75)
op, judge = context.make("{kind}", LinearSpec(inputs=75, outputs=41), weight=weight, bias=None)
x = context.data.rows_for(weight, 9)
context.compare(context.run(op, x)[0], judge(x), tolerance=2e-3)
check_product(context.backend, "q6_k", 288)
"""
    environment = {**os.environ, "XLLM_CPU_TILES": tiles, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_keep_the_checkpoints_type(tmp_path, dtype):
    with LLM(write_checkpoint(tmp_path, dtype=dtype), device="cpu") as llm:
        assert llm.backend.target.dtype == dtype
        assert llm.backend.fallbacks == set()
        assert llm.backend.batch_invariant
        assert max(logprob_errors(llm, tmp_path, PROSE[:500])) < 0.02


@pytest.mark.real
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 0.001), ("auto", 0.02)])
def test_real_weights_match_transformers(dtype, bound):
    with LLM(REAL, device="cpu", dtype=dtype) as llm:
        assert max(logprob_errors(llm, REAL, PROSE[5000:9000], new_tokens=64)) < bound


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_latent_attention_has_the_bits_of_storing_the_vector_twice(dtype):
    backend = Backend(next(plugin for plugin in discover() if plugin.name == "cpu"), dtype=dtype)
    sizes = {"heads": 3, "kv_heads": 1, "head_size": 96, "page_size": 32, "max_context": 512}
    plain = AttentionSpec(scale=0.1, windows=(None,), **sizes)
    twice = backend.attention(plain)
    once = backend.attention(evolve(plain, latent_size=72))

    generator = torch.Generator().manual_seed(0)
    q, kv = torch.randn(301, 4 * 96, generator=generator).split([3 * 96, 96], dim=1)
    layout = batch_layout([0, 301], [301], [0, 10], np.arange(1, 11, dtype=np.int32), 32)
    expected, got = (
        op.attend(0, q, kv, kv, op.allocate(11)[0], op.plan(layout, None))[0].view(301, 3, -1)
        for op in (twice, once)
    )
    backend.close()

    assert got.equal(expected[..., :72])
    assert 2 * once.bytes_per_page == twice.bytes_per_page
