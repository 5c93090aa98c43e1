import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

from support.checkpoints import PROSE, REAL, logprob_errors, write_checkpoint
from xllm import LLM, SamplingParams, conformance
from xllm.backend import Bucket, CaptureError, StepInputs, StepOutputs
from xllm.backend.active import Backend
from xllm.backend.discovery import discover, select


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance(name, dtype):
    result = conformance.check("cpu", name, dtype=dtype)
    assert (result.status, result.detail) == ("passed", "")


@pytest.mark.parametrize(
    ("tiles", "checks"),
    [("avx512", sorted(conformance.CHECKS.keys() - {"grouped_matmul", "quantized"})), ("neon", [])],
)
def test_other_processors_tiles_conform(tiles, checks):
    """LLVM splits their vectors to fit whatever this CPU has. Experts use the same tile, which is slow to compile."""
    code = f"""
from xllm.backend.discovery import discover, select
from xllm.conformance import check
from xllm.conformance.context import Trial
for name in {checks}:
    assert (result := check("cpu", name)).status == "passed", result
trial = Trial(*select(discover(), "cpu"), "bfloat16", timed=False)
weight = trial.quantized("int4", 32, 41, 75)
trial.agree(*trial.make("int4", lambda backend: backend.linear(weight)), trial.random(9, 75))
"""
    subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "XLLM_CPU_TILES": tiles}, check=True
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
def test_the_integer_tile_compiles_to_vnni_on_whole_registers():
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni"
    command = [
        sys.executable,
        Path(__file__).with_name("compile_for.py"),
        "sapphirerapids",
        features,
    ]
    assert re.search(r"vpdpwssd.*zmm", subprocess.check_output(command, text=True))


@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_does_not_change_a_bit(tiny, monkeypatch, threads):
    params = SamplingParams(seed=0, max_tokens=20, logprobs=2, n=3)
    expected = LLM(tiny, device="cpu").generate(PROSE[:700], params)[0].outputs
    monkeypatch.setattr("xllm_cpu.hooks.host_threads", lambda: threads)
    assert LLM(tiny, device="cpu").generate(PROSE[:700], params)[0].outputs == expected


def test_a_second_process_compiles_nothing(tiny):
    code = f"""
from numba.core import event
from xllm import LLM, SamplingParams
with event.install_recorder("numba:run_pass") as passes:
    LLM({str(tiny)!r}, device="cpu").generate(["a" * 50, "b"], SamplingParams(max_tokens=3, logprobs=2, regex="a+"))
print(len(passes.buffer))
"""
    LLM(tiny, device="cpu").close()
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0"


def test_sixteen_bit_products_beat_float16_and_cannot_overflow():
    """The worst case for the 32-bit sums is a row that is parallel to the weight's."""
    backend, generator = (
        Backend(*select(discover(), "cpu"), "bfloat16"),
        torch.Generator().manual_seed(0),
    )
    weight = torch.randn(64, 1024, generator=generator).bfloat16()
    weight[0], weight[1, 1:], weight[2] = 1.984375, 0, weight[2] * 1e-12
    linear, x = backend.linear(weight), torch.randn(64, 1024, generator=generator)
    x[:, 7] *= 30
    for rows in (x, weight.float() * -3.7):
        exact, bound = (
            rows.double() @ weight.double().T,
            rows.norm(dim=1)[:, None] * weight.double().norm(dim=1),
        )
        assert ((linear(rows) - exact).abs() <= 5e-5 * bound).all()
    exact = x.double() @ weight.double().T
    assert (linear(x) - exact).std() < (x.half().double() @ weight.double().T - exact).std()
    x[0, 3], x[1, 3] = torch.nan, torch.inf
    assert linear(x).isfinite().any(1).tolist() == [False, False] + [True] * 62


class TestCapture:
    backend = Backend(*select(discover(), "cpu"))
    inputs = StepInputs(None, None, None, [], 8)

    def capture(self, function, x):
        return self.backend.graphs().capture(
            lambda _: StepOutputs(function(x), []), self.inputs, Bucket(8)
        )

    @pytest.mark.parametrize("between", [torch.neg, lambda x: x.mul_(2), lambda x: x.double()])
    def test_a_torch_op_between_kernels_is_refused_not_dropped(self, between):
        linear = self.backend.linear(torch.eye(8))
        with pytest.raises(CaptureError):
            self.capture(lambda x: linear(between(linear(x))), torch.ones(8, 8))

    def test_a_replay_allocates_nothing_and_leaves_padding_alone(self):
        linear, x = self.backend.linear(2 * torch.eye(8)), torch.ones(8, 8)
        replay = self.capture(lambda x: linear(linear(linear(x))), x)
        replay(self.inputs)
        x.fill_(3)
        with profile(profile_memory=True) as recorded:
            hidden = replay(self.inputs._replace(live=5)).hidden
        assert not any(event.cpu_memory_usage for event in recorded.events())
        assert hidden[:, 0].tolist() == [24] * 5 + [8] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_keep_the_checkpoints_type(tmp_path, dtype):
    llm = LLM(write_checkpoint(tmp_path, dtype=dtype), device="cpu")
    assert (llm.backend.target.dtype, llm.backend.fallbacks, llm.backend.batch_invariant) == (
        dtype,
        set(),
        True,
    )
    assert max(logprob_errors(llm, tmp_path, PROSE[:500])) < 0.02


@pytest.mark.real
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 0.001), ("auto", 0.02)])
def test_real_weights_match_transformers(dtype, bound):
    with LLM(REAL, device="cpu", dtype=dtype) as llm:
        assert max(logprob_errors(llm, REAL, PROSE[5000:9000], new_tokens=64)) < bound


def test_the_validation_script_runs(request):
    """On a small model, since its real work takes an accelerator."""
    script = request.config.rootpath / "benchmarks" / "validate.py"
    output = subprocess.check_output([sys.executable, script, "cpu", "--small"], text=True)
    for line in (
        "Mean logprob error",
        "one stream, eager",
        "8 requests, xllm",
        "8 requests, Transformers",
    ):
        assert line in output
