"""A warm start reads what Transformers made of the checkpoint before, and never a stale answer."""

import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from support.checkpoints import edit_json
from support.families import FAMILIES, write_family
from xllm import LLM
from xllm.frontend.text.tokenizer_files import load_tokenizer
from xllm.models.checkpoint import Checkpoint
from xllm.models.rope import rope_table


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def tokenizer_of(folder):
    return load_tokenizer(folder, Checkpoint(str(folder)).config)


def table_of(folder):
    checkpoint = Checkpoint(str(folder))
    return rope_table(checkpoint.text_config, checkpoint.layers[0].rope, 8)


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3", "qwen3_moe"])
def test_a_second_load_asks_transformers_nothing(family, tmp_path, monkeypatch):
    assert family in FAMILIES
    write_family(tmp_path, family)
    first = LLM(tmp_path, device="reference", max_cache_size=2**22)
    monkeypatch.delattr(AutoConfig, "for_model")

    with first, LLM(tmp_path, device="reference", max_cache_size=2**22) as second:
        assert second.model_size == first.model_size
        assert second.tokenizer.serialized() == first.tokenizer.serialized()


def test_a_warm_server_does_not_import_transformers(tiny, llm):
    program = f"""
import sys
import xllm.cli, xllm.server.process
from xllm import LLM, SamplingParams
llm = LLM({str(tiny)!r}, device="reference", max_cache_size=2**22)
llm.chat([{{"role": "user", "content": "a"}}], SamplingParams(max_tokens=1))
print(sorted({{"transformers", "huggingface_hub"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_what_is_not_a_plain_setting_comes_from_the_original(tiny):
    config = Checkpoint(str(tiny)).config

    assert config.to_dict()["hidden_size"] == config.hidden_size
    assert not hasattr(config, "no_such_setting")


def test_an_edited_config_is_read_again(folder):
    tables = []
    for factor in (2.0, 4.0):
        rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": factor}
        edit_json(folder / "config.json", rope_parameters=rope)
        tables.append(table_of(folder))

    assert torch.equal(tables[0][2], tables[1][4])


def test_an_edited_tokenizer_is_read_again(folder):
    tokenizer_of(folder)
    (folder / "chat_template.jinja").write_text("new")
    edit_json(folder / "tokenizer_config.json", eos_token="<s>")

    tokenizer = tokenizer_of(folder)
    assert tokenizer.chat_template == "new"
    assert tokenizer.named_tokens["eos_token"] == "<s>"
