import ast
import importlib
import inspect
import re
import subprocess
import sys
import zipfile
from itertools import product

import numpy as np
import pytest
import torch

from support import vendors
from support.accelerators import (
    TOLERANCE,
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    for_each_family,
    on_hardware,
)
from support.checkpoints import PROSE, logprob_errors, write_checkpoint
from support.families import write_family
from support.speech import assert_hears_as_transformers
from xllm import LLM, SamplingParams, conformance
from xllm.engine.cache.tables import batch_layout


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype)


def test_speech(device, tmp_path):
    assert_hears_as_transformers(device, tmp_path, "float16", 0.05)


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float16")


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float16")


@pytest.mark.parametrize("family", ["deepseek_v2 with groups and YaRN", "deepseek_v3"])
def test_deepseek_runs_on_the_vendors_ops(device, tmp_path, family):
    vendors.assert_deepseek_runs_on_the_vendors_ops(device, tmp_path, family)


def test_ties_at_a_cut_all_stay(context):
    vendors.assert_ties_at_a_cut_all_stay(context)


def test_shares_of_experts_add_up(context):
    vendors.assert_shares_of_experts_add_up(context)


def test_a_quantized_table_is_looked_up(context):
    vendors.assert_looks_up(context, context.data.quantized("int8", 64, 41, 128))


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("group", [32, 96])
def test_quantized_projections_and_experts(context, kind, group):
    data = context.data
    vendors.assert_multiplies(context, data.quantized(kind, group, 41, 96, shuffled=True))
    vendors.assert_multiplies_experts(
        context, data.quantized(kind, group, 3, 40, 96, shuffled=True)
    )


@pytest.mark.parametrize(("dtype", "is_declined"), [("bfloat16", False), ("float16", True)])
def test_sinks_need_bfloat16(device, dtype, is_declined):
    assert ("sinks" in conformance.check(device, "attention", dtype=dtype).detail) == is_declined


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_quantized_mixture_runs_in_graphs_as_on_the_reference(device, install, tmp_path, kind):
    install("bare", capabilities="on_host=False")  # on the host, weights are rounded otherwise
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    model = write_family(tmp_path, "mixtral", num_hidden_layers=1, **sizes)
    settings = {"dtype": "float16", "quantization": kind, "max_cache_size": 2**22}
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)

    with LLM(model, device="bare", **settings) as llm:
        [expected] = llm.generate(PROSE[:30], params)[0].outputs
    with LLM(model, device=device, **settings) as llm:
        [got] = llm.generate(PROSE[:30], params)[0].outputs
        assert not llm.backend.fallbacks
        assert llm.stats().device.graph_replays >= 3

    assert got.token_ids == expected.token_ids
    assert got.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=0.05)


def test_a_head_may_be_wider_than_the_kernel(context):
    vendors.assert_multiplies(context, context.data.quantized("int8", 8, 70_000, 8))


def test_few_graphs_serve_every_step_that_only_decodes(device, tiny):
    LLM(tiny, device=device, max_cache_size=2**22).close()  # imports the backend
    from xllm_npu.graphs import coarse_bucket

    buckets = set()
    for count, pages in product(range(1, 513), (1, 65, 1024)):
        starts = list(range(count + 1))
        page_starts = [0, *range(pages, pages + count)]
        table = np.ones(page_starts[-1], np.int32)
        bucket = coarse_bucket(batch_layout(starts, [1] * count, page_starts, table, 128))
        assert 0 <= bucket.tokens - count < 128
        buckets.add(bucket)
    assert len(buckets) == 22


@pytest.mark.skipif(on_hardware("npu"), reason="needs the stand-in")
@pytest.mark.parametrize(
    ("name", "streams", "captures"), [("Ascend950PR", 99, 4), ("Ascend910B1", 2, 2)]
)
def test_steps_beyond_the_devices_graphs_run_eagerly(
    device, standin, tmp_path, monkeypatch, name, streams, captures
):
    monkeypatch.setattr(standin.npu, "get_device_name", lambda index: name)
    monkeypatch.setattr(standin.npu, "free_streams", streams)
    model = write_checkpoint(tmp_path, head_dim=32, num_hidden_layers=1)
    params = SamplingParams(max_tokens=2, ignore_eos=True)

    with LLM(model, device=device, max_cache_size=2**22) as llm:
        for count in (1, 2, 4, 8, 16):
            llm.generate([[5, 6]] * count, params)
        errors = logprob_errors(llm, model, PROSE[:20], new_tokens=3)
        assert llm.stats().device.graph_captures == captures
    assert max(errors) < TOLERANCE["bfloat16"]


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
    assert len(ops) == 13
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
