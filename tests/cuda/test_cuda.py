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
    for_each_family,
    on_hardware,
)
from xllm import conformance

HARDWARE = on_hardware("cuda")
SLOW_CHECKS = ("attention", "model", "graphs", "sampler")
MATMUL_KERNELS = {"attend", "_grouped_matmul", "_quantized_matmul"}
OTHER_KERNELS = {"merge_splits", "_rotate_and_store", "_rms_norm", "_gated_activation", "_sample"}


def dtypes_for(check):
    """The interpreter is slow, and has no bfloat16."""
    if HARDWARE:
        return ("float16", "float32", "bfloat16")
    return ("float16",) if check in SLOW_CHECKS else ("float16", "float32")


CASES = [(check, dtype) for check in conformance.CHECKS for dtype in dtypes_for(check)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype)


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float16")


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float32")


@pytest.mark.real
@pytest.mark.skipif(not HARDWARE, reason="too slow under the interpreter")
def test_real_weights(device):
    assert_real_greedy_text(device, "bfloat16")


@pytest.mark.parametrize(("architecture", "shared_memory_kb"), [(80, 99), (90, 227)])
def test_every_kernel_compiles_and_fits_any_ampere(architecture, shared_memory_kb):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(architecture)]
    lines = subprocess.check_output(command, env=environment).splitlines()
    variants = [json.loads(line) for line in lines]

    assert {variant["kernel"] for variant in variants} == MATMUL_KERNELS | OTHER_KERNELS
    for variant in variants:
        uses_tensor_cores = variant["kernel"] in MATMUL_KERNELS and variant["dtype"] != "*fp32"
        assert variant["cubin"]
        assert variant["shared"] <= shared_memory_kb * 1024, variant
        assert variant["mma"] == uses_tensor_cores, variant
