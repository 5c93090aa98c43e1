"""Loading a tokenizer from a checkpoint's files."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from xllm.errors import CheckpointError, describe
from xllm.frontend.text.tokenizer import Tokenizer

_TEXT_FILES = ("*token*.json", "tekken.json", "vocab.json", "merges.txt", "chat_template.*")


def load_tokenizer(folder: Path, config: Any, *, optional: bool = False) -> Tokenizer:
    """If it is optional and the folder has none, each byte is a token."""
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        if not optional:
            raise CheckpointError(f"{folder} has no tokenizer.json")
        codec = tokenizers.Tokenizer(
            tokenizers.models.BPE({c: b for b, c in bytes_to_unicode().items()}, [])
        )
        codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        codec.decoder = tokenizers.decoders.ByteLevel()
        return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=codec))
    try:
        with (
            tempfile.TemporaryDirectory() as clean
        ):  # Transformers would choke on a BOM, or put it in prompts
            for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
                Path(clean, path.name).write_text(path.read_text("utf-8-sig"), "utf-8")
            for path in folder.glob("*.model"):
                shutil.copy(path, clean)
            pretrained = AutoTokenizer.from_pretrained(
                clean, config=config, trust_remote_code=False
            )
        if (processors := folder / "chat_template.json").exists():  # the one that knows images
            pretrained.chat_template = json.loads(processors.read_bytes())["chat_template"]
        return Tokenizer(pretrained)
    except Exception as error:
        raise CheckpointError(
            f"cannot load the tokenizer in {folder}: {describe(error)}"
        ) from error
