"""Which tokenizer a checkpoint's files give."""

import pytest
import tokenizers
from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer

from support.checkpoints import BOS, PROSE, REAL, edit_json, make_tokenizer
from xllm.frontend.text.tokenizer_files import load_tokenizer
from xllm.models.checkpoint import Checkpoint

TEXT = "Hello there, it's 2024:\n\n1.  naïve 你好 "


def load(folder, model_type="llama"):
    return load_tokenizer(folder, AutoConfig.for_model(model_type))


def write_sentencepiece(folder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    LlamaTokenizer(vocabulary, merges, add_bos_token=True).save_pretrained(folder)


def write_byte_level(folder):
    make_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "gemma3_text"])
@pytest.mark.parametrize(
    ("write", "declared"),
    [
        (write_byte_level, "LlamaTokenizerFast"),
        (write_byte_level, "GemmaTokenizer"),
        (write_byte_level, None),
        (write_sentencepiece, "GPT2Tokenizer"),
    ],
)
def test_the_file_overrules_a_class_of_another_kind(tmp_path, write, declared, model_type):
    write(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(TEXT).ids

    tokenizer = load(tmp_path, model_type)
    assert tokenizer.encode(TEXT, "prompt", True) == expected
    assert tokenizer.decode(expected[1:]) == TEXT


@pytest.mark.parametrize("write", [write_byte_level, write_sentencepiece])
@pytest.mark.parametrize("add_bos_token", [True, False])
def test_an_ordinary_checkpoint_has_transformers_ids(tmp_path, write, add_bos_token):
    write(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=add_bos_token)
    expected = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = load(tmp_path)
    for text in (TEXT, " the", "<s>the</s> the", ""):
        assert tokenizer.encode(text, "prompt", True) == expected(text).input_ids


def test_transformers_is_not_shown_a_tekken_file(tmp_path, monkeypatch):
    """It would give it to mistral-common, whose tokenizer has no chat template or grammar."""
    shown = []
    from_pretrained = AutoTokenizer.from_pretrained

    def spy(folder, **options):
        shown.extend(path.name for path in folder.iterdir())
        return from_pretrained(folder, **options)

    write_byte_level(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", spy)

    assert load(tmp_path, "mistral").encode("", "prompt", True) == [BOS]
    assert "tokenizer.json" in shown
    assert "tekken.json" not in shown


@pytest.mark.real
def test_a_real_checkpoint_has_transformers_ids():
    checkpoint = Checkpoint(REAL)
    text = TEXT + PROSE[:5000]
    tokens = load_tokenizer(checkpoint.folder, checkpoint.config).encode(text, "prompt", True)
    assert tokens == AutoTokenizer.from_pretrained(REAL)(text).input_ids
