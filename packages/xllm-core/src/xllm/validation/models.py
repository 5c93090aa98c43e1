"""Models in the shapes of real ones, and requests for them. Nothing is downloaded."""

import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from xllm.validation.stage import Job

Config = dict[str, Any]

LLAMA_1B: Config = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "max_position_embeddings": 16384,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
SMALL = LLAMA_1B | {
    "vocab_size": 2048,
    "max_position_embeddings": 2048,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}


class Request(NamedTuple):
    """A prompt with a token for each letter, and how many tokens to generate."""

    prompt: str
    tokens: int


def model_folder(job: Job, config: Config) -> Path:
    """A new folder with the config and a tokenizer, but no weights."""
    folder = Path(tempfile.mkdtemp(dir=job.scratch))
    (folder / "config.json").write_text(json.dumps(config))

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{number}" for number in range(len(pieces), config["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def sized(job: Job, config: Config) -> Config:
    return SMALL if job.small else config


def letters(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.ascii_letters, k=count))


def batch_requests(job: Job, seed: int) -> list[Request]:
    """The lengths are always the same. The seed picks the text, so that no prefix is cached."""
    count, lengths = (8, range(4, 12)) if job.small else (256, range(100, 1025))
    sizes = random.Random(0)
    text = random.Random(seed)
    return [
        Request(letters(text, sizes.choice(lengths)), sizes.choice(lengths)) for _ in range(count)
    ]
