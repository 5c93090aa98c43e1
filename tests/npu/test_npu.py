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
    for_each_family,
)
from xllm import LLM, SamplingParams, conformance


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype, fallen_back=["sampler", "quantized"])


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float16")


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float16")


@pytest.mark.real
def test_real_weights(device):
    assert_real_greedy_text(device, "float16")


def test_a_head_size_that_the_kernel_lacks_runs_eagerly_on_the_reference(device, tiny):
    with LLM(tiny, device=device, max_cache_size=2**22) as llm:
        assert llm.generate("a", SamplingParams(max_tokens=3))[0].finished
        assert "attention" in llm.backend.fallbacks
        assert llm.stats().device.graph_replays == 0


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Reads a file of the published torch-npu wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    target = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
    subprocess.run([*download, *target, "torch-npu==2.13.0"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield lambda name: archive.read(f"torch_npu/{name}").decode()


@pytest.fixture
def standin(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    return importlib.import_module("npu_standin")


def assert_has_signature(op, schema):
    """The op may leave out arguments that have defaults."""
    required = inspect.Parameter.empty
    ours = inspect.signature(op).parameters.values()
    theirs = torch._C.parse_schema(schema).arguments

    our_positional = [each.name for each in ours if each.kind != each.KEYWORD_ONLY]
    their_positional = [each.name for each in theirs if not each.kwarg_only]
    assert our_positional == their_positional[: len(our_positional)]

    our_defaults = {each.name: each.default for each in ours}
    their_defaults = {
        each.name: each.default_value if each.has_default_value() else required for each in theirs
    }
    assert our_defaults.items() <= their_defaults.items()
    for left_out in their_defaults.keys() - our_defaults.keys():
        assert their_defaults[left_out] is not required


def test_the_stand_ins_ops_have_the_published_signatures(wheel, standin):
    declarations = wheel("csrc/aten/npu_native_functions_by_codegen.yaml")
    schemas = dict(re.findall(r"func: (\w+)(\(.*)", declarations))
    ops = {name: op for name, op in vars(standin).items() if name.startswith("npu_")}
    assert len(ops) == 7
    for name, op in ops.items():
        assert_has_signature(op, name + schemas[name])


def test_the_stand_ins_graphs_have_the_published_signatures(wheel, standin):
    module = ast.parse(wheel("npu/graphs.py"))
    published = {
        f"{owner.name}.{method.name}": [argument.arg for argument in method.args.args]
        for owner in module.body
        if isinstance(owner, ast.ClassDef)
        for method in owner.body
        if isinstance(method, ast.FunctionDef)
    }

    def parameters(function):
        return list(inspect.signature(function).parameters)

    assert published["graph.__init__"] == parameters(standin.Npu.graph)
    assert published["NPUGraph.update"] == parameters(standin.NPUGraph.update)
