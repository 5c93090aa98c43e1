import ast
import importlib
import inspect
import re
import subprocess
import sys
import zipfile

import pytest
import torch

from support.accelerators import (
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    models,
)
from support.checkpoints import write_checkpoint
from xllm import LLM, SamplingParams, conformance


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype, fallen_back=["sampler", "quantized"])


def test_speculation(device, tmp_path):
    assert_speculates(
        device, write_checkpoint(tmp_path, head_dim=32, num_hidden_layers=1), "float16"
    )


@models
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float16")


@pytest.mark.real
def test_real_weights(device):
    assert_real_greedy_text(device, "float16")


def test_a_head_size_that_the_kernel_lacks_runs_eagerly_on_the_reference(device, tiny):
    with LLM(tiny, device=device, max_cache_size=2**22) as llm:
        assert llm.generate("a", SamplingParams(max_tokens=3))[0].finished
        assert ("attention" in llm.backend.fallbacks, llm.stats().device.graph_replays) == (True, 0)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    target = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "download",
            "-q",
            "--no-deps",
            *target,
            "-d",
            folder,
            "torch-npu==2.13.0",
        ],
        check=True,
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield lambda name: archive.read(f"torch_npu/{name}").decode()


@pytest.fixture
def standin(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    return importlib.import_module("npu_standin")


def test_the_stand_ins_ops_have_the_published_signatures(wheel, standin):
    schemas = dict(
        re.findall(r"func: (\w+)(\(.*)", wheel("csrc/aten/npu_native_functions_by_codegen.yaml"))
    )
    ops = {name: op for name, op in vars(standin).items() if name.startswith("npu_")}
    assert len(ops) == 7
    for name, op in ops.items():
        theirs, ours = (
            torch._C.parse_schema(name + schemas[name]).arguments,
            inspect.signature(op).parameters,
        )
        positional = [each.name for each in ours.values() if each.kind != each.KEYWORD_ONLY]
        assert (
            positional == [each.name for each in theirs if not each.kwarg_only][: len(positional)]
        )
        defaults = {
            each.name: each.default_value if each.has_default_value() else inspect.Parameter.empty
            for each in theirs
        }
        assert {each.name: each.default for each in ours.values()}.items() <= defaults.items()
        assert all(
            defaults[missing] is not inspect.Parameter.empty
            for missing in defaults.keys() - ours.keys()
        )


def test_the_stand_ins_graphs_have_the_published_signatures(wheel, standin):
    classes = [
        node for node in ast.parse(wheel("npu/graphs.py")).body if isinstance(node, ast.ClassDef)
    ]
    methods = {
        (c.name, f.name): [a.arg for a in f.args.args]
        for c in classes
        for f in c.body
        if isinstance(f, ast.FunctionDef)
    }
    assert methods["graph", "__init__"] == list(inspect.signature(standin.Npu.graph).parameters)
    assert methods["NPUGraph", "update"] == list(
        inspect.signature(standin.NPUGraph.update).parameters
    )
