"""Each architecture against Transformers in fp32, on random weights of awkward sizes."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import (
    AWKWARD,
    PROSE,
    edit_json,
    judge,
    logprob_errors,
    make_tokenizer,
    randomize,
    write_checkpoint,
)
from support.families import FAMILIES, LONGROPE, YARN
from support.plugins import register
from xllm import LLM, SamplingParams
from xllm.errors import CheckpointError


def write(folder, family, **changes):
    return write_checkpoint(folder, family.split()[0], **FAMILIES[family] | changes)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_and_the_cpu_gives_the_same_bits_in_a_crowd(tmp_path, family):
    write(tmp_path, family)
    for device in ("reference", "cpu"):
        llm = LLM(tmp_path, device=device, max_tokens_per_batch=100, max_cache_size=2**22)
        assert max(logprob_errors(llm, tmp_path, PROSE[:700])) < 1e-4

    prompts = [PROSE[:700], PROSE[:300], "a", PROSE[900:950]]
    params = SamplingParams(seed=0, max_tokens=9, logprobs=1)
    alone = LLM(
        tmp_path, device="cpu", enable_graph=False, enable_prefix_cache=False, max_seqs_per_batch=1
    )
    in_a_crowd = [output.outputs for output in llm.generate(prompts, params)]
    assert in_a_crowd == [output.outputs for output in alone.generate(prompts, params)]
    assert llm.backend.batch_invariant
    assert llm.stats().device.eager_steps.total() == 0


def test_longrope_takes_its_long_factors_when_the_context_is_raised(tmp_path):
    write(tmp_path, "phi3 with LongRoPE", original_max_position_embeddings=128)
    assert LLM(tmp_path, device="reference").config.max_model_len == 128

    raised = LLM(tmp_path, device="reference", max_model_len=1000)
    assert max(logprob_errors(raised, tmp_path, PROSE[:700])) < 1e-4


def test_latent_attention_caches_one_vector_for_all_heads(tmp_path):
    llm = LLM(write(tmp_path, "deepseek_v3"), device="reference", max_cache_size=2**20)
    vector_bytes = (22 + 10) * 4  # the latent part and the rotary part, in fp32
    page_bytes = 2 * 16 * 2 * vector_bytes  # layers, tokens, and a copy each as key and value
    assert llm.stats().total_pages + 1 == 2**20 // page_bytes


def test_the_example_in_the_docs_adds_a_model(tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs" / "models.md").read_text()
    model = write_checkpoint(tmp_path / "model", "helium", head_dim=18, hidden_size=108)
    with pytest.raises(CheckpointError, match=r"'helium'.*qwen3_moe"):
        LLM(model, device="reference")
    register(tmp_path, "helium", "my_models", group="xllm.models")
    (tmp_path / "my_models.py").write_text(
        page.split("```python\n# my_models.py")[1].split("```")[0]
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert max(logprob_errors(LLM(model, device="reference"), model, PROSE[:300])) < 1e-4


def test_what_is_no_language_model_is_named(tiny, tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_diffusers_version": "0.30"}))
    with pytest.raises(CheckpointError, match="diffusion"):
        LLM(tmp_path)
    with pytest.raises(CheckpointError, match="without vision"):
        LLM(tiny, backend="vlm")


def test_gemma3_with_a_vision_tower_serves_its_text(tmp_path):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        "gemma3", text_config=AWKWARD | FAMILIES["gemma3_text"], vision_config=tower
    )
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert max(logprob_errors(LLM(tmp_path, device="reference"), tmp_path, PROSE[:300])) < 1e-4


@pytest.mark.parametrize(
    ("family", "older"),
    [
        (
            "gemma3_text",
            {
                "rope_theta": 1e5,
                "rope_local_base_freq": 100.0,
                "sliding_window_pattern": 2,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        (
            "phi3 with LongRoPE",
            {
                "rope_theta": 1e4,
                "rope_scaling": {
                    "type": "longrope",
                    **{k: v for k, v in LONGROPE.items() if "factor" in k},
                },
            },
        ),
        (
            "deepseek_v3",
            {
                "rope_theta": 1e4,
                "rope_scaling": {
                    "type": "yarn",
                    **{k: v for k, v in YARN.items() if "rope" not in k},
                },
            },
        ),
    ],
)
def test_configs_as_older_checkpoints_spell_them(tmp_path, family, older):
    path = write(tmp_path, family) / "config.json"
    judge(str(tmp_path))  # reads today's spelling
    edit_json(path, drop=("rope_parameters", "layer_types"), **older)
    assert max(logprob_errors(LLM(tmp_path, device="reference"), tmp_path, PROSE[:300])) < 1e-4
