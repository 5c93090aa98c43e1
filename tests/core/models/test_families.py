"""Each architecture against Transformers in fp32, on random weights of awkward sizes."""

import json
from functools import partial

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import (
    AWKWARD,
    PROSE,
    edit_json,
    logprob_errors,
    make_tokenizer,
    randomize,
)
from support.families import FAMILIES, write_family
from xllm import LLM, SamplingParams
from xllm.errors import CheckpointError
from xllm.models import families
from xllm.models.checkpoint import Checkpoint

MODEL_TYPES = sorted(
    {each.config_type or each.model_type for each in families.xllm_architectures()}
)


def config_only(folder, model_type, **settings):
    """A checkpoint without weights."""
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **settings}))
    return Checkpoint(str(folder))


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_and_the_cpu_gives_the_same_bits_in_a_crowd(tmp_path, family):
    write_family(tmp_path, family)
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


def test_latent_attention_caches_one_vector_for_all_heads(tmp_path):
    llm = LLM(write_family(tmp_path, "deepseek_v3"), device="reference", max_cache_size=2**20)
    vector_bytes = (22 + 10) * 4  # the latent part and the rotary part, in fp32
    page_bytes = 2 * 16 * vector_bytes  # layers and tokens
    assert llm.stats().total_pages + 1 == 2**20 // page_bytes


def test_sparse_attention_reads_a_cached_prefix_and_takes_quantized_weights(tmp_path):
    write_family(tmp_path, "deepseek_v32")
    params = SamplingParams(seed=0, max_tokens=5, logprobs=1)
    with LLM(tmp_path, device="cpu", quantization="int8", max_cache_size=2**22) as llm:
        [first] = llm.generate(PROSE[:300], params)
        [second] = llm.generate(PROSE[:300], params)

    assert second.num_cached_tokens > FAMILIES["deepseek_v32"]["index_topk"]
    assert second.outputs == first.outputs


def test_a_first_layer_without_an_indexer_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="layer 0 has no indexer"):
        config_only(tmp_path, "glm_moe_dsa", index_topk_pattern="SF", num_hidden_layers=2).design  # noqa: B018


def test_gemma3_with_a_vision_tower_serves_its_text(tmp_path):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = AWKWARD | FAMILIES["gemma3_text"]
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=tower)
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    llm = LLM(tmp_path, device="reference", backend="llm")

    assert max(logprob_errors(llm, tmp_path, PROSE[:300])) < 1e-4


def test_gemma2_alternates_windows_and_like_layers_have_equal_caches(tmp_path):
    caches = [layer.cache for layer in config_only(tmp_path, "gemma2").layers]

    assert [cache.window for cache in caches[:4]] == [4096, None, 4096, None]
    assert len(set(caches)) == 2


def test_every_fourth_layer_of_smollm3_has_no_rope(tmp_path):
    layers = config_only(tmp_path, "smollm3").layers

    assert [index for index, layer in enumerate(layers) if not layer.rope] == [*range(3, 36, 4)]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_refuses_an_unknown_layer_type(tmp_path, model_type):
    unknown = "sliding_attention" if model_type.startswith("llama4") else "chunked_attention"
    text = {"num_hidden_layers": 3, "layer_types": ["full_attention", unknown, "full_attention"]}
    is_nested = "text_config" in AutoConfig.for_model(model_type).sub_configs
    settings = {"text_config": text} if is_nested else text
    if model_type.startswith("deepseek"):
        settings = FAMILIES[model_type] | settings

    with pytest.raises(
        CheckpointError, match=rf"(layer 1 has the type |invalid types: \{{)'{unknown}'"
    ):
        config_only(tmp_path, model_type, **settings).design.layer_specs()


@pytest.mark.parametrize("layer_type", ["linear_attention", "never_heard_of"])
def test_an_unknown_layer_type_is_refused_before_the_weights_are_needed(tmp_path, layer_type):
    write_family(tmp_path, "qwen3")
    edit_json(tmp_path / "config.json", layer_types=[layer_type, "full_attention"])
    (tmp_path / "model.safetensors").unlink()

    with pytest.raises(CheckpointError, match=layer_type):
        LLM(tmp_path, device="reference")


def test_what_is_no_language_model_is_named(tiny, tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_diffusers_version": "0.30"}))
    with pytest.raises(CheckpointError, match="diffusion"):
        LLM(tmp_path)
    with pytest.raises(CheckpointError, match="without vision"):
        LLM(tiny, backend="vlm")


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "llama4_text", "glm_moe_dsa"])
def test_drafts_from_a_quantized_copy_change_no_bit(tmp_path, family):
    write_family(tmp_path, family)
    load = partial(LLM, tmp_path, device="cpu", max_cache_size=2**22)
    plain = load(num_speculative_tokens=0)
    drafting = load(speculative_algorithm="quantized", enable_adaptive_speculation=False)
    params = SamplingParams(seed=0, max_tokens=40, logprobs=1, ignore_eos=True)

    [output] = drafting.generate(PROSE[:100], params)

    assert output.outputs == plain.generate(PROSE[:100], params)[0].outputs
    assert drafting.stats().device.accepted_tokens.total() > 0
