import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.accelerators import (
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    models,
    on_hardware,
)
from support.checkpoints import write_checkpoint
from xllm import conformance

HARDWARE = on_hardware("cuda")


CASES = [
    (name, dtype)
    for name in conformance.CHECKS
    for dtype in ("float16", "float32", "bfloat16")
    if HARDWARE
    or dtype == "float16"
    or (dtype == "float32" and name not in ("attention", "model", "graphs", "sampler"))
]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype)


def test_speculation(device, tmp_path):
    assert_speculates(
        device, write_checkpoint(tmp_path, head_dim=32, num_hidden_layers=1), "float16"
    )


@models
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float32")


@pytest.mark.real
@pytest.mark.skipif(not HARDWARE, reason="too slow under the interpreter")
def test_real_weights(device):
    assert_real_greedy_text(device, "bfloat16")


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_and_fits_any_ampere(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(architecture)]
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert {each["kernel"] for each in kernels} == {
        "attend",
        "merge_splits",
        "_rotate_and_store",
        "_norm",
        "_gate",
        "_multiply",
        "_project",
        "_sample",
    }
    for each in kernels:
        assert each["cubin"]
        assert each["shared"] <= (99 if architecture == 80 else 227) * 1024, each
        assert each["mma"] == (
            each["kernel"] in ("attend", "_multiply", "_project") and each["dtype"] != "*fp32"
        ), each
