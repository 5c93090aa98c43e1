import psutil
import pytest
import torch
from attrs import evolve

from support import vendors
from support.accelerators import (
    assert_conforms,
    assert_matches_transformers,
    assert_real_greedy_text,
    assert_speculates,
    for_each_family,
    on_hardware,
)
from support.servers import as_process, metrics
from support.speech import assert_hears_as_transformers
from xllm import LLM, SamplingParams, conformance
from xllm.errors import BackendError


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("name", conformance.CHECKS)
def test_conformance(device, name, dtype):
    assert_conforms(device, name, dtype, fallen_back=["quantized"] * (dtype == "float32"))


def test_speech(device, tmp_path):
    assert_hears_as_transformers(device, tmp_path, "float32", 1e-3)


def test_speculation(device, tmp_path):
    assert_speculates(device, tmp_path, "float16")


@for_each_family
def test_a_model_matches_transformers(device, tmp_path, family):
    assert_matches_transformers(device, tmp_path, family, "float32")


def test_a_server_runs_the_engine_in_its_own_process(device, tiny, llm, tmp_path):
    request = {"prompt": "Hello", "temperature": 0, "max_tokens": 8}
    [expected] = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))
    flags = [f"--device={device}", "--dtype=float32", "--max-cache-size=8000000"]

    with as_process(tmp_path / "log", tiny, *flags) as (server, client):
        reply = client.post("/v1/completions", json=request).json()
        commands = [child.cmdline() for child in psutil.Process(server.pid).children()]
        counts = metrics(client)

    assert reply["choices"][0]["text"] == expected.outputs[0].text
    assert any("xllm.engine_process" in command for command in commands)
    assert counts["xllm_graph_replays_total"] > 0


@pytest.mark.parametrize("family", ["deepseek_v2 with groups and YaRN", "deepseek_v3"])
def test_deepseek_runs_on_the_vendors_ops(device, tmp_path, family):
    vendors.assert_deepseek_runs_on_the_vendors_ops(device, tmp_path, family)


def test_ties_at_a_cut_all_stay(context):
    vendors.assert_ties_at_a_cut_all_stay(context)


def test_shares_of_experts_add_up(context):
    vendors.assert_shares_of_experts_add_up(context)


def test_a_quantized_table_is_looked_up(context):
    vendors.assert_looks_up(context, context.data.quantized("int8", 64, 41, 128))


@pytest.mark.parametrize(("kind", "middle"), [("int4", 8), ("int8", 128)])
@pytest.mark.parametrize("group", [128, 256])
def test_quantized_weights_with_and_without_zero_points(context, kind, middle, group):
    weight = context.data.quantized(kind, group, 41, 256, shuffled=True)
    vendors.assert_multiplies(context, weight)
    vendors.assert_multiplies(context, evolve(weight, zeros=torch.full_like(weight.zeros, middle)))


@pytest.mark.real
def test_real_weights(device):
    assert_real_greedy_text(device, "float32")


@pytest.mark.skipif(on_hardware("mlu"), reason="needs the stand-in")
def test_a_card_without_bfloat16_says_so(device, tiny, monkeypatch):
    monkeypatch.setattr("mlu_standin.Mlu.has_bfloat16", False)
    with pytest.raises(BackendError, match="--dtype float16"):
        LLM(tiny, device=device, dtype="bfloat16")
