"""Tokenizers from GGUF metadata, against the originals and against llama.cpp."""

import json
import shutil
import subprocess

import gguf
import pytest
import tokenizers
from gguf import TokenType
from huggingface_hub import hf_hub_download

from support.checkpoints import PROSE, REAL
from xllm.errors import CheckpointError
from xllm.frontend.text.tokenizer_files import load_tokenizer

TEXTS = [
    PROSE[:2000],
    "  It's 1234567 steps (or so) to the café,\r\n\n\tisn't it?   你好 🙂 ",
    "<|im_start|>user\nx²=٣<|im_end|>\n",
]
PIECES = {"▁": -9, "a": -9, "b": -9, "▁a": -2, "ab": -1, "▁ab": -3, "ba": -4}


def write_vocabulary(path, tokens, kinds, architecture="llama", **fields):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    for name, value in fields.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def sentencepiece(path, architecture="llama", **fields):
    tokens = ["<unk>", "<s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    kinds = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256
    kinds += [TokenType.NORMAL] * len(PIECES) + [TokenType.UNUSED]
    scores = [0.0] * 259 + [*map(float, PIECES.values()), 0.0]
    fields = {"tokenizer_model": "llama", "token_scores": scores, "bos_token_id": 1} | fields
    return load_tokenizer(
        write_vocabulary(path, [*tokens, "[PAD]"], kinds, architecture, **fields), None
    )


def pieces(tokenizer, text):
    return [tokenizer.token_text(token) for token in tokenizer.encode(text, "prompt", True)]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """SmolLM2's tokenizer: the original, and a GGUF file."""
    original = tokenizers.Tokenizer.from_file(hf_hub_download(REAL, "tokenizer.json"))
    model = json.loads(original.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    added = original.get_added_tokens_decoder()
    path = write_vocabulary(
        tmp_path_factory.mktemp("gguf") / "vocabulary.gguf",
        tokens,
        [TokenType.CONTROL if i in added else TokenType.NORMAL for i in range(len(tokens))],
        tokenizer_model="gpt2",
        tokenizer_pre="smollm",
        token_merges=[" ".join(pair) for pair in model["merges"]],
    )
    return original, path


@pytest.mark.real
def test_ids_are_those_of_the_original(real):
    original, path = real
    tokenizer = load_tokenizer(path, None)

    for text in TEXTS:
        assert tokenizer.encode(text, "prompt", True) == original.encode(text).ids
        assert tokenizer.decode(original.encode(text).ids) == text


@pytest.mark.real
@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on the PATH")
def test_ids_are_those_of_llama_cpp(real):
    _, path = real
    text = "".join(TEXTS)
    command = ["llama-tokenize", "--model", path, "--ids", "--stdin", "--no-escape"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)

    assert load_tokenizer(path, None).encode(text, "prompt", True) == json.loads(result.stdout)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokenizer = sentencepiece(tmp_path / "v.gguf")

    assert pieces(tokenizer, "aba bab<|end|>a") == [
        "<s>",
        " ab",
        "a",
        " ",
        "b",
        "ab",
        "<|end|>",
        " a",
    ]
    assert tokenizer.decode(tokenizer.encode("a é\n", "prompt", False)) == "a é\n"
    assert tokenizer.token_id("[PAD]") is None


def test_the_file_may_switch_off_the_first_space_and_bos(tmp_path):
    tokenizer = sentencepiece(tmp_path / "v.gguf", add_space_prefix=False, add_bos_token=False)

    assert pieces(tokenizer, "a a") == ["a", " a"]


def test_phi3s_control_tokens_take_the_spaces_after_them(tmp_path):
    tokenizer = sentencepiece(tmp_path / "v.gguf", "phi3")

    assert pieces(tokenizer, "<|end|>\na") == ["<s>", "<|end|>", " a"]


def test_named_templates_are_read(tmp_path):
    templates = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    tokenizer = sentencepiece(tmp_path / "v.gguf", chat_template=templates)

    assert tokenizer.chat_templates == {"default": "A", "tool_use": "B"}


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tokenizer_model": "t5"}, "of the kind 't5'"),
        ({"tokenizer_model": "gpt2"}, "pre-tokenizer is None.*set tokenizer"),
        ({"tokenizer_model": "gpt2", "tokenizer_pre": "new"}, "pre-tokenizer is 'new'"),
    ],
)
def test_unknown_rules_are_refused_and_never_guessed(tmp_path, fields, problem):
    with pytest.raises(CheckpointError, match=problem):
        sentencepiece(tmp_path / "v.gguf", **fields)
