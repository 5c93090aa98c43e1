"""PEFT adapters, merged at load, against the peft package in fp32."""

import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from support.adapters import base_model, merged_by_peft, train
from support.checkpoints import (
    PROSE,
    VOCAB,
    edit_json,
    editing_tensors,
    logprob_errors,
    make_tokenizer,
    write_checkpoint,
)
from support.families import FAMILIES
from support.quantized import SIZES, quantize_checkpoint
from support.ranks import as_threads
from support.vision import write_vision_checkpoint
from xllm import LLM, SamplingParams
from xllm.checkpoint.weights import StoredWeights
from xllm.errors import CheckpointError
from xllm.models.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLES = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
HELLO = [{"role": "user", "content": "Hello"}]


def load(model, **settings):
    return LLM(model, device="reference", max_cache_size=2**22, **settings)


def worst_error(llm, judge):
    return max(logprob_errors(llm, judge, PROSE[:100], new_tokens=3))


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("biased"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture
def adapter(tiny, tmp_path):
    train(base_model(tiny), tmp_path / "adapter")
    return tmp_path / "adapter"


VARIANTS = {
    "some layers": {"r": 1, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    "rsLoRA": {"r": 70, "use_rslora": True},
    "patterns": {
        "rank_pattern": {"v_proj": 7, "^model.layers.0.mlp.up_proj": 2},
        "alpha_pattern": {r"1\.self_attn\..*": 11, "proj": 100},
    },
    "tables": {"target_modules": TABLES},
    "DoRA": {"use_dora": True, "target_modules": ["q_proj", "down_proj", *TABLES]},
    "LoRA's biases": {"lora_bias": True},
    "the model's biases": {"bias": "all", "target_modules": ["q_proj"]},
    "whole modules": {"modules_to_save": [*TABLES, "norm", "mlp"], "target_modules": ["q_proj"]},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_gives_the_logprobs_of_pefts_merged_model(biased, tmp_path, variant):
    train(base_model(biased), tmp_path, **VARIANTS[variant])
    llm = load(tmp_path)
    assert worst_error(llm, merged_by_peft(biased, tmp_path)) < 1e-4
    assert worst_error(llm, biased) > 1e-2


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3", {}),
        ("deepseek_v3", {}),
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        ("granitemoe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    ],
)
def test_fused_projections_and_experts(tmp_path, family, settings):
    base = write_checkpoint(tmp_path / "base", family, **FAMILIES[family])
    trained = train(base_model(base), tmp_path / "adapter", **settings)
    assert worst_error(load(tmp_path / "adapter"), trained.merge_and_unload()) < 1e-4


def test_an_adapter_from_when_each_expert_was_a_module(tmp_path):
    base = write_checkpoint(tmp_path / "base", "mixtral", **FAMILIES["mixtral"])
    adapter = tmp_path / "adapter"
    train(base_model(base), adapter, target_modules=["q_proj"])
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj", "w1", "w2", "w3"])

    with editing_tensors(adapter, "adapter_model.safetensors") as tensors:
        for name, weight in load_file(base / "model.safetensors").items():
            if ".experts." in name:
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(3, weight.shape[1])
                tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 3)
    assert worst_error(load(adapter), merged_by_peft(base, adapter)) < 1e-4


@pytest.mark.parametrize("vocab_size", [None, VOCAB + 6])
@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
    ],
)
def test_a_tied_base_gives_the_model_as_trained(tied, tmp_path, settings, stays_tied, vocab_size):
    """Not as peft merges it, which adds one table's update to both, and warns of that."""
    trained = train(base_model(tied, vocab_size), tmp_path, **settings)
    assert worst_error(load(tmp_path), trained) < 1e-4
    assert StoredWeights(Checkpoint(str(tmp_path)), torch.float32).tied == stays_tied


@pytest.mark.parametrize("vocab_size", [VOCAB + 6, VOCAB - 1])
@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens"]])
def test_a_resized_vocabulary(tiny, tmp_path, vocab_size, targets):
    trained = train(base_model(tiny, vocab_size), tmp_path, target_modules=targets)
    prompt = [5, vocab_size - 1, 7]
    assert max(logprob_errors(load(tmp_path), trained.merge_and_unload(), prompt, 3)) < 1e-4


def test_weights_beside_the_adapter_are_its_base_whatever_it_names(tiny, adapter):
    expected = merged_by_peft(tiny, adapter)
    shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/no/such/folder")
    assert worst_error(load(adapter), expected) < 1e-4


def test_a_base_on_the_hub_is_fetched_at_the_adapters_revision(tiny, adapter, monkeypatch):
    asked = []

    def download(name, revision, **options):
        asked.append((name, revision))
        return tiny

    expected = merged_by_peft(tiny, adapter)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="me/base", revision="v2")
    shutil.copy(tiny / "config.json", adapter)  # some trainers leave one here

    llm = load(adapter)
    assert asked == [("me/base", "v2")]
    assert llm.name == "adapter"
    assert worst_error(llm, expected) < 1e-4


def test_the_adapters_template_and_generation_config_win(adapter):
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "Mine"}')
    (adapter / "generation_config.json").write_text('{"do_sample": false}')
    llm = load(adapter)
    [output] = llm.chat(HELLO, SamplingParams(max_tokens=1))
    assert llm.tokenizer.decode(output.prompt_token_ids) == "Mine"
    assert Checkpoint(str(adapter)).sampling_defaults == {"temperature": 0}


def test_the_adapters_tokenizer_wins(tiny, tmp_path):
    train(base_model(tiny, VOCAB + 1), tmp_path)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    [output] = load(tmp_path).generate("<new>", SamplingParams(max_tokens=1))
    assert output.prompt_token_ids[-1] == VOCAB


def test_a_quantized_base_is_widened_where_the_adapter_changes_it(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", **SIZES)
    quantized = quantize_checkpoint(plain, tmp_path / "quantized", "gptq reordered")
    adapter = tmp_path / "adapter"
    trained = train(base_model(plain), adapter, target_modules=["v_proj", "o_proj"], use_dora=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(quantized))

    assert worst_error(load(adapter), trained) < 1e-4
    assert worst_error(load(adapter, quantization="int8"), trained) < 0.05


def test_ranks_merge_their_parts(biased, tmp_path):
    trained = train(base_model(biased), tmp_path, use_dora=True, modules_to_save=["lm_head"])
    with as_threads(tmp_path, 2, device="reference") as llm:
        assert worst_error(llm, trained) < 1e-4


def test_the_digests_know_the_adapter_and_its_scale(tiny, adapter):
    def digests(folder):
        checkpoint = Checkpoint(str(folder))
        return [checkpoint.digest(), StoredWeights(checkpoint, torch.float32).digest()]

    seen = digests(tiny) + digests(adapter)
    edit_json(adapter / "adapter_config.json", lora_alpha=6)
    seen += digests(adapter)
    with editing_tensors(adapter, "adapter_model.safetensors") as tensors:
        tensors[max(tensors)][20, 1] += 1
    seen += digests(adapter)
    assert len(set(seen)) == 8


def test_a_vision_tower_is_adapted_too(tmp_path):
    base = write_vision_checkpoint(tmp_path / "base", "qwen2_5_vl")
    trained = train(base_model(base, auto=AutoModelForImageTextToText), tmp_path / "adapter")
    merged = shutil.copytree(base, tmp_path / "merged")
    trained.merge_and_unload().save_pretrained(merged)

    def logprob(model):
        content = [{"type": "image", "image": Image.radial_gradient("L").resize((32, 32))}]
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
        [output] = load(model).chat([{"role": "user", "content": content}], params)
        [entry] = output.outputs[0].logprobs[0].values()
        return entry.logprob

    assert logprob(tmp_path / "adapter") == pytest.approx(logprob(merged), abs=1e-4)


def settings(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def tensor(name, *shape):
    def store(folder):
        with editing_tensors(folder, "adapter_model.safetensors") as tensors:
            tensors[f"base_model.model.{name}"] = torch.ones(shape)

    return store


def pickled(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")


QUERY = "model.layers.0.self_attn.q_proj"
FAULTS = {
    "type IA3": settings(peft_type="IA3"),
    "alora_invocation_tokens": settings(alora_invocation_tokens=[5]),
    "layer_replication": settings(layer_replication=[[0, 2], [1, 2]]),
    "init_lora_weights=pissa": settings(init_lora_weights="pissa"),
    "has rank 3, but adapter_config.json says 4": settings(r=4),
    "other tensors than adapter_config.json implies": settings(use_dora=True),
    "adapter_config.json of adapter is invalid": settings(alpha_pattern={"(": 1}),
    "names no base model": settings(base_model_name_or_path=None),
    "base_model_name_or_path.*/no/such/base": settings(base_model_name_or_path="/no/such/base"),
    "safetensors form only": pickled,
    "changes score.weight": tensor("score.weight", 2, 54),
    "changes layers.0.self_attn.q_proj.bias": tensor(f"{QUERY}.lora_B.bias", 120),
    "holds .*lora_E": tensor(f"{QUERY}.lora_E", 3),
    "does not fit layers.0.self_attn.q_proj": tensor(f"{QUERY}.lora_A.weight", 3, 50),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_merged_is_named(adapter, message):
    FAULTS[message](adapter)
    with pytest.raises(CheckpointError, match=message):
        load(adapter)
