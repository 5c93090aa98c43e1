"""Checkpoints as people have them."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from support.checkpoints import (
    PROSE,
    REAL,
    edit_json,
    editing_tensors,
    judge,
    logprob_errors,
    randn_like,
    write_checkpoint,
)
from support.families import FAMILIES
from support.ranks import as_threads
from xllm import LLM, SamplingParams
from xllm.checkpoint.weights import StoredWeights
from xllm.errors import CheckpointError
from xllm.models.checkpoint import Checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=8)
WEIGHTS = "model.safetensors"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
HELLO = [{"role": "user", "content": "Hello"}]


def load(model, **settings):
    return LLM(model, device="reference", **settings)


def answer(llm, params=GREEDY):
    return llm.chat(HELLO, params)[0].outputs[0].token_ids


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my model")


def worst_error(llm, model):
    return max(logprob_errors(llm, model, PROSE[:100], new_tokens=3))


def test_a_path_may_have_a_tilde_spaces_and_a_trailing_slash(copy, llm, monkeypatch):
    monkeypatch.setenv("HOME", str(copy.parent))
    loaded = load("~/my model/")
    assert answer(loaded) == answer(llm)
    assert loaded.name == "my model"


def test_shards(tmp_path, llm):
    folder = write_checkpoint(tmp_path, shard="100KB")
    assert answer(load(folder)) == answer(llm)

    shard = max(folder.glob("model-*"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shard.name}"):
        load(folder)


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_table_is_held_once_under_whichever_names_it_is_stored(tmp_path, stored):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    with editing_tensors(tmp_path) as tensors:
        table = tensors.pop(EMBEDDING)
        tensors.update({name: table.clone() for name in stored})

    loaded = load(tmp_path)
    assert worst_error(loaded, tmp_path) < 1e-4
    weights = StoredWeights(Checkpoint(str(tmp_path)), torch.float32)
    assert weights.tied
    assert weights.stored == judge(str(tmp_path)).num_parameters()


def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    with editing_tensors(tmp_path) as tensors:
        tensors[HEAD] = randn_like(tensors[EMBEDDING])

    assert worst_error(load(tmp_path), tmp_path) < 1e-4
    assert worst_error(load(tmp_path, quantization="int8"), tmp_path) < 0.05
    drafting = {"speculative_algorithm": "quantized", "enable_adaptive_speculation": False}
    with as_threads(tmp_path, 2, device="reference", **drafting) as sharded:
        assert worst_error(sharded, tmp_path) < 1e-4
        answer(sharded)
        assert sharded.stats().device.accepted_tokens["quantized"] >= 5


def test_a_head_that_differs_in_its_last_value_is_not_tied(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True, vocab_size=3000)
    with editing_tensors(tmp_path) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][-1, -1] += 1
    assert not StoredWeights(Checkpoint(str(tmp_path)), torch.float32).tied


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: f"model.{name}",
        lambda name: name.replace("model.layers.1.", "layers.1."),
    ],
)
def test_names_may_lack_the_models_prefix_or_have_it_twice(copy, rename):
    with editing_tensors(copy) as tensors:
        for name in list(tensors):
            tensors[rename(name)] = tensors.pop(name)
    assert worst_error(load(copy), copy) < 1e-4


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v3"])
def test_experts_may_be_stacked_as_transformers_holds_them(tmp_path, family):
    write_checkpoint(tmp_path, family, **FAMILIES[family])
    stacked = {name: each.clone() for name, each in judge(str(tmp_path)).state_dict().items()}
    assert any(name.endswith("experts.gate_up_proj") for name in stacked)
    save_file(stacked, tmp_path / WEIGHTS)
    assert worst_error(load(tmp_path), tmp_path) < 1e-4


def test_a_bias_that_no_layer_stores_is_zero_but_a_gap_is_a_fault(tmp_path):
    write_checkpoint(tmp_path, attention_bias=True)
    without("model.layers.0.self_attn.o_proj.bias")(tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks the tensor .*0.self_attn.o_proj.bias"):
        load(tmp_path)

    without("model.layers.1.self_attn.o_proj.bias")(tmp_path)
    assert worst_error(load(tmp_path), tmp_path) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "leftover"),
    [("mistral", {"attention_bias": True, "mlp_bias": True}), ("llama", {"sliding_window": 5})],
)
def test_settings_that_the_family_does_not_have_are_ignored(tmp_path, model_type, leftover):
    write_checkpoint(tmp_path, **leftover)
    edit_json(tmp_path / "config.json", model_type=model_type)
    assert worst_error(load(tmp_path), tmp_path) < 1e-4


def test_the_config_may_name_the_file_of_weights(copy, llm):
    (copy / WEIGHTS).rename(copy / "other.safetensors")
    edit_json(copy / "config.json", transformers_weights="other.safetensors")
    assert answer(load(copy)) == answer(llm)


def test_the_settings_that_ranks_compare_include_the_quantization(copy):
    quantization = {"quant_method": "gptq", "bits": 4}
    edit_json(copy / "config.json", quantization_config=quantization)
    assert Checkpoint(str(copy)).settings["quantization_config"] == quantization


def test_older_spellings_of_the_config(tmp_path, install):
    install("plain")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    folder = write_checkpoint(tmp_path / "model", rope_parameters=rope, dtype=torch.bfloat16)
    expected = answer(load(folder))
    older = {
        "rope_theta": 500.0,
        "rope_scaling": {"type": "linear", "factor": 4.0},
        "torch_dtype": "bfloat16",
    }
    edit_json(folder / "config.json", drop=("rope_parameters", "dtype"), **older)
    assert answer(load(folder)) == expected
    assert LLM(folder, device="plain").backend.target.dtype == torch.bfloat16


def test_the_template_may_be_in_the_tokenizer_config(copy, llm):
    edit_json(
        copy / "tokenizer_config.json", chat_template=(copy / "chat_template.jinja").read_text()
    )
    (copy / "chat_template.jinja").unlink()
    assert answer(load(copy)) == answer(llm)


@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"],
)
def test_a_file_saved_by_a_windows_editor(copy, llm, name):
    (copy / name).write_bytes(b"\xef\xbb\xbf" + (copy / name).read_bytes().replace(b"\n", b"\r\n"))
    assert answer(load(copy)) == answer(llm)


def test_the_checkpoints_sampling_defaults_apply_unless_the_request_has_its_own(copy, llm):
    edit_json(copy / "generation_config.json", do_sample=True, top_k=1)
    loaded = load(copy)
    assert answer(loaded, SamplingParams(max_tokens=8)) == answer(llm)
    assert answer(loaded, SamplingParams(max_tokens=8, top_k=0, seed=0)) != answer(llm)


def without(name):
    def drop(folder):
        with editing_tensors(folder) as tensors:
            del tensors[name]

    return drop


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def removed(name):
    return lambda folder: (folder / name).unlink()


FAULTS = {
    "lacks the tensor model.layers.1.mlp.up_proj.weight": without(
        "model.layers.1.mlp.up_proj.weight"
    ),
    "lm_head.weight, and config.json does not set tie_word_embeddings": without(HEAD),
    "Git LFS pointer": rewritten(WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1"),
    "damaged or incomplete": rewritten(WEIGHTS, lambda content: content[:-9]),
    "safetensors form only": lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"),
    "no config.json": removed("config.json"),
    "cannot read .*config.json": rewritten("config.json", lambda _: b"{,}"),
    "no tokenizer.json": removed("tokenizer.json"),
    "cannot load the tokenizer": rewritten("tokenizer.json", lambda content: content[:-9]),
    "model_type 'mamba'.*linear_attention": config(
        model_type="mamba", auto_map={"AutoConfig": "remote.Config"}
    ),
    "RoPE scaling 'dynamic'": config(
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "quantized with bitsandbytes": config(quantization_config={"quant_method": "bitsandbytes"}),
    "activation 'relu'": config(hidden_act="relu"),
    "has shape": config(intermediate_size=80),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_stops_start_up_with_one_line_that_names_it(copy, message):
    FAULTS[message](copy)
    with pytest.raises(CheckpointError, match=message) as failure:
        load(copy)
    assert "\n" not in str(failure.value)


def test_a_path_that_is_not_a_folder(tiny):
    with pytest.raises(CheckpointError, match="neither a folder"):
        load(tiny / "no" / "such")
    with pytest.raises(CheckpointError, match="is a file"):
        load(tiny / WEIGHTS)


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (
        load(tmp_path, load_format="dummy").generate("Hi", GREEDY)[0] for _ in range(2)
    )
    assert first.prompt_token_ids == list(b"Hi")
    assert first.outputs == second.outputs


@pytest.mark.real
def test_a_hub_model_matches_transformers_and_loads_again_without_a_network(monkeypatch):
    assert max(logprob_errors(load(REAL), REAL, PROSE[:600])) < 1e-3
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert answer(load(REAL))
