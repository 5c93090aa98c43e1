"""Loading a tokenizer from a checkpoint's files."""

import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from xllm.checkpoint.hub import read_json
from xllm.errors import CheckpointError, describe
from xllm.frontend.text.tokenizer import Tokenizer

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# Not tekken.json, which Transformers would hand to mistral-common wherever that is installed.
_TEXT_FILES = ("*token*.json", "vocab.json", "merges.txt", "chat_template.*")
_PROBE = "It's 1234567 steps (or so) to the café,\nisn't it? 你好 🙂"


def load_tokenizer(
    folder: Path, config: Any, *, base: Path | None = None, optional: bool = False
) -> Tokenizer:
    """The tokenizer in `folder`. An adapter with no vocabulary takes what it lacks from its `base`.

    If it is optional and there is none, each byte is a token.
    """
    folders = [base, folder] if base and not _has_vocabulary(folder) else [folder]
    if not any(map(_has_vocabulary, folders)):
        if optional:
            return _byte_tokenizer()
        raise CheckpointError(f"{folder} has no tokenizer.json")

    try:
        with tempfile.TemporaryDirectory() as scratch:
            for source in folders:
                _copy_files(source, Path(scratch))
            return Tokenizer(_load(Path(scratch), config))
    except Exception as error:
        raise CheckpointError(
            f"cannot load the tokenizer in {folder}: {describe(error)}"
        ) from error


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def _has_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    in_settings = settings.exists() and "chat_template" in read_json(settings)
    return in_settings or any(folder.glob("chat_template.*"))


def _copy_files(source: Path, target: Path) -> None:
    """Copies without any BOM, which Transformers would choke on, or put in prompts."""
    if _has_template(source):
        for outdated in list(target.glob("chat_template.*")):
            outdated.unlink()

    for pattern in _TEXT_FILES:
        for path in source.glob(pattern):
            (target / path.name).write_text(path.read_text("utf-8-sig"), "utf-8")
    for path in source.glob("*.model"):
        shutil.copyfile(path, target / path.name)


def _load(folder: Path, config: Any) -> Any:
    pretrained = _load_declared_class(folder, config)
    if pretrained is None:
        pretrained = PreTrainedTokenizerFast.from_pretrained(folder)

    processor_template = folder / "chat_template.json"  # the one that knows images
    if processor_template.exists():
        pretrained.chat_template = read_json(processor_template)["chat_template"]
    return pretrained


def _load_declared_class(folder: Path, config: Any) -> Any:
    """Transformers' tokenizer, or `None` if it reads or writes plain text unlike tokenizer.json.

    A family's class keeps only the file's vocabulary, and brings rules of its own. Many checkpoints
    declare the wrong one: Llama's drops every space from a byte-level vocabulary, and others fail.
    """
    load = partial(AutoTokenizer.from_pretrained, folder, config=config, trust_remote_code=False)
    path = folder / "tokenizer.json"
    if not path.exists():
        return load()

    with suppress(Exception):  # a fault of the files themselves shows when they are loaded plainly
        declared = load()
        if type(declared) is PreTrainedTokenizerFast:
            return declared
        from_file = tokenizers.Tokenizer.from_file(str(path))
        if _round_trip(declared.backend_tokenizer) == _round_trip(from_file):
            return declared
    return None


def _round_trip(codec: tokenizers.Tokenizer) -> tuple[list[int], str]:
    codec.no_padding()
    codec.no_truncation()
    tokens = codec.encode(_PROBE, add_special_tokens=False).ids
    return tokens, codec.decode(tokens)


def _byte_tokenizer() -> Tokenizer:
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=codec))
