import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import PROSE, REAL, logprob_errors, write_checkpoint
from xllm import LLM, SamplingParams
from xllm.errors import CheckpointError

GREEDY = SamplingParams(temperature=0, max_tokens=8)
HELLO = [{"role": "user", "content": "Hello"}]


def load(model, **settings):
    return LLM(model, device="reference", **settings)


def answer(llm, params=GREEDY):
    return llm.chat(HELLO, params)[0].outputs[0].token_ids


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my model")


def edit(path, drop=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(content | changes))


def test_a_path_may_have_a_tilde_spaces_and_a_trailing_slash(copy, llm, monkeypatch):
    monkeypatch.setenv("HOME", str(copy.parent))
    loaded = load("~/my model/")
    assert (answer(loaded), loaded.name) == (answer(llm), "my model")


def test_shards(tmp_path, llm):
    folder = write_checkpoint(tmp_path, shard="100KB")
    assert answer(load(folder)) == answer(llm)
    (shard := max(folder.glob("model-*"))).unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shard.name}"):
        load(folder)


def test_a_tied_head_may_be_stored_or_not(tmp_path):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True)
    expected, tensors = answer(load(folder)), load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in tensors
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(
        {**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"].clone()},
        folder / "model.safetensors",
    )
    assert answer(load(folder)) == expected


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
    edit(folder / "config.json", drop=("rope_parameters", "dtype"), **older)
    assert answer(load(folder)) == expected
    assert LLM(folder, device="plain").backend.target.dtype == torch.bfloat16


def test_the_template_may_be_in_the_tokenizer_config(copy, llm):
    edit(copy / "tokenizer_config.json", chat_template=(copy / "chat_template.jinja").read_text())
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
    edit(copy / "generation_config.json", do_sample=True, top_k=1)
    loaded = load(copy)
    assert answer(loaded, SamplingParams(max_tokens=8)) == answer(llm)
    assert answer(loaded, SamplingParams(max_tokens=8, top_k=0, seed=0)) != answer(llm)


def drop_tensor(folder):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")


def config(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


FAULTS = {
    "lacks the tensor model.layers.1.mlp.up_proj.weight": drop_tensor,
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "damaged or incomplete": lambda f: (f / "model.safetensors").write_bytes(
        (f / "model.safetensors").read_bytes()[:-9]
    ),
    "safetensors form only": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "cannot read .*config.json": lambda f: (f / "config.json").write_text("{,}"),
    "no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "model_type 'mamba'.*llama": config(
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
        load(tiny / "model.safetensors")


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (
        load(tmp_path, load_format="dummy").generate("Hi", GREEDY)[0] for _ in range(2)
    )
    assert (first.prompt_token_ids, first.outputs) == (list(b"Hi"), second.outputs)


@pytest.mark.real
def test_a_hub_model_matches_transformers_and_loads_again_without_a_network(monkeypatch):
    assert max(logprob_errors(load(REAL), REAL, PROSE[:600])) < 1e-3
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert answer(load(REAL))
