"""RoPE's scaling schemes, the context that each allows, and M-RoPE."""

import pytest
from transformers import AutoConfig

from support.checkpoints import PROSE, edit_json, judge, logprob_errors, make_tokenizer
from support.families import LONGROPE, YARN, write_family
from xllm import LLM
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import discover
from xllm.backend.ops.mrope import MropeSpec
from xllm.backend.ops.rope import random_table
from xllm.errors import ConfigError
from xllm.models.rope import longest_context, usual_context


def older_spelling(scheme, parameters):
    scaling = {name: value for name, value in parameters.items() if not name.startswith("rope_")}
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": {"type": scheme, **scaling}}


OLDER_SPELLINGS = {
    "gemma3_text": {
        "rope_theta": 1e5,
        "rope_local_base_freq": 100.0,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3 with LongRoPE": older_spelling("longrope", LONGROPE),
    "deepseek_v3": older_spelling("yarn", YARN),
}


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_configs_as_older_checkpoints_spell_them(tmp_path, family):
    write_family(tmp_path, family)
    judge(str(tmp_path))  # reads today's spelling
    edit_json(
        tmp_path / "config.json", drop=("rope_parameters", "layer_types"), **OLDER_SPELLINGS[family]
    )

    assert max(logprob_errors(LLM(tmp_path, device="reference"), tmp_path, PROSE[:300])) < 1e-4


def test_longrope_takes_its_long_factors_when_the_context_is_raised(tmp_path):
    write_family(tmp_path, "phi3 with LongRoPE", original_max_position_embeddings=128)
    assert LLM(tmp_path, device="reference").config.max_model_len == 128

    raised = LLM(tmp_path, device="reference", max_model_len=1000)
    assert max(logprob_errors(raised, tmp_path, PROSE[:700])) < 1e-4


@pytest.mark.parametrize(
    ("declared", "scaling", "expected"),
    [
        (32768, {"factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (40960, {"factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (131072, {"factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        (131072, {"factor": 2.0, "original_max_position_embeddings": 32768}, 131072),
        (32768, {"factor": 4.0}, 131072),
    ],
    ids=["Qwen2.5", "Qwen3", "raised already", "raised further", "no original length"],
)
def test_yarn_stretches_the_original_context_once(declared, scaling, expected):
    config = AutoConfig.for_model(
        "qwen3", max_position_embeddings=declared, rope_scaling={"rope_type": "yarn", **scaling}
    )

    assert longest_context(config) == expected
    assert usual_context(config) == expected


def test_yarn_added_to_a_config_serves_prompts_past_its_declared_context(tmp_path):
    write_family(tmp_path, "qwen3", max_position_embeddings=128)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edit_json(
        tmp_path / "config.json", drop=("rope_parameters",), rope_theta=1e4, rope_scaling=scaling
    )
    prompt = PROSE[:700]

    with LLM(tmp_path, device="cpu", max_cache_size=2**22) as llm:
        assert llm.config.max_model_len == 512
        assert len(make_tokenizer().encode(prompt)) > 256
        assert max(logprob_errors(llm, tmp_path, prompt)) < 1e-4
    with pytest.raises(ConfigError, match="context is 512 tokens"):
        LLM(tmp_path, device="reference", max_model_len=513)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_mrope_gives_text_the_bits_of_plain_rope(device):
    [plugin] = [plugin for plugin in discover() if plugin.name == device]
    backend = Backend(plugin)
    data = CaseData(backend.target)
    table = random_table(data, 38)
    mrope = backend.make(MropeSpec(axes=(0, 1, 2) * 6 + (0,)), table=table)
    q = data.random(5, 3 * 38)
    k = data.random(5, 38)
    positions = data.integers(len(table), 5)

    plain_q, plain_k = backend.rope(table)(q.clone(), k.clone(), positions)
    got_q, got_k = mrope(q, k, positions[:, None].repeat(1, 3).T)
    backend.close()

    assert got_q.equal(plain_q)
    assert got_k.equal(plain_k)
