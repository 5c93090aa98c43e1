"""Loading a tokenizer from a checkpoint's files."""

import hashlib
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from attrs import evolve

from xllm.checkpoint.hub import read_json
from xllm.checkpoint.saved import derived
from xllm.errors import CheckpointError, ConfigError, describe
from xllm.frontend.text.tiktoken_file import TIKTOKEN_FILE, convert_tiktoken_file
from xllm.frontend.text.tokenizer import BYTE_ALPHABET, Pretrained, Tokenizer

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", TIKTOKEN_FILE)
# Not tekken.json, which Transformers would hand to mistral-common wherever that is installed.
_TEXT_FILES = ("*token*.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.*")
_BINARY_FILES = "*.model"
_PROBE = "It's 1234567 steps (or so) to the café,\nisn't it? 你好 🙂"


def load_tokenizer(
    folder: Path,
    config: Any,
    *,
    base: Path | None = None,
    optional: bool = False,
    chat_template: str | None = None,
) -> Tokenizer:
    """The tokenizer in `folder`. An adapter with no vocabulary takes what it lacks from its `base`.

    A GGUF file may stand for a folder. If it is optional and there is none, each byte is a token.
    """
    folders = [base, folder] if base and not _has_vocabulary(folder) else [folder]
    if any(map(_has_vocabulary, folders)):
        pretrained = _read(folders, config)
    elif optional:
        pretrained = _byte_tokenizer()
    else:
        raise CheckpointError(f"{folder} has no tokenizer.json")
    return Tokenizer(evolve(pretrained, chat_template=chat_template or pretrained.chat_template))


def read_chat_template(given: str | None) -> str | None:
    """The source of a template that is given as itself or as a file."""
    if not given or "{{" in given or "{%" in given:
        return given
    try:
        source = Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read chat_template: {describe(error)}") from None
    if not source.strip():
        raise ConfigError(f"chat_template is an empty file: {given}")
    return source


def _read(folders: list[Path], config: Any) -> Pretrained:
    try:
        if folders[0].is_file():
            from xllm.frontend.text.gguf_tokenizer import gguf_tokenizer

            return gguf_tokenizer(folders[0])
        return _pretrained(folders, config)
    except Exception as error:
        raise CheckpointError(
            f"cannot load the tokenizer in {folders[-1]}: {describe(error)}"
        ) from error


def _pretrained(folders: list[Path], config: Any) -> Pretrained:
    def load(original_config: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            for source in folders:
                _copy_files(source, Path(scratch))
            loaded = _load(Path(scratch), original_config)
        return {
            "codec": loaded.backend_tokenizer.to_str(),
            "encode_special_tokens": loaded.backend_tokenizer.encode_special_tokens,
            "chat_template": loaded.chat_template,
            "special_tokens_map": loaded.special_tokens_map,
            "eos_token_id": loaded.eos_token_id,
        }

    parts = derived(load, config, *map(_digests, folders))
    codec = tokenizers.Tokenizer.from_str(parts.pop("codec"))
    codec.encode_special_tokens = parts.pop("encode_special_tokens")
    return Pretrained(codec, **parts)


def _digests(folder: Path) -> list[tuple[str, str]]:
    paths = {path for pattern in (*_TEXT_FILES, _BINARY_FILES) for path in folder.glob(pattern)}
    return [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in sorted(paths)]


def _has_vocabulary(folder: Path) -> bool:
    return folder.is_file() or any((folder / name).exists() for name in _VOCABULARIES)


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
    for path in source.glob(_BINARY_FILES):
        shutil.copyfile(path, target / path.name)


def _load(folder: Path, config: Any) -> Any:
    from transformers import PreTrainedTokenizerFast

    if (folder / TIKTOKEN_FILE).exists() and not (folder / "tokenizer.json").exists():
        convert_tiktoken_file(folder)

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
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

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


def _byte_tokenizer() -> Pretrained:
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(BYTE_ALPHABET, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    return Pretrained(codec)
