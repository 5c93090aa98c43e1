"""Kimi's vocabulary, a `tiktoken.model`, as a `tokenizer.json`.

Such a file has only the ranks of tokens. The rules for cutting text into words, and the number of
reserved tokens, are in the checkpoint's Python code, which xllm never runs. So they are here.
"""

import base64
from pathlib import Path

from tokenizers import AddedToken

from xllm.checkpoint.hub import read_json

TIKTOKEN_FILE = "tiktoken.model"

_KIMI_CLASS = "TikTokenTokenizer"
_RESERVED_TOKENS = 256
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = (
    r"[\p{Han}]+"
    rf"|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def convert_tiktoken_file(folder: Path) -> None:
    """Write `tokenizer.json` beside the folder's `tiktoken.model`."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):  # type: ignore[misc]
        load_tiktoken_bpe = staticmethod(_read_ranks)

    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") != _KIMI_CLASS:
        raise ValueError(f"{TIKTOKEN_FILE} is read only for Kimi's {_KIMI_CLASS}")

    codec = Converter(str(folder / TIKTOKEN_FILE), pattern=KIMI_WORDS).converted()
    named = settings.get("added_tokens_decoder", {})
    first = codec.get_vocab_size()
    for token in range(first, first + _RESERVED_TOKENS):
        entry = named.get(str(token), {"content": f"<|reserved_token_{token}|>", "special": True})
        special = entry.get("special", False)
        codec.add_tokens([AddedToken(entry["content"], special=special, normalized=False)])
    codec.save(str(folder / "tokenizer.json"))


def _read_ranks(tiktoken_url: str) -> dict[bytes, int]:
    lines = map(str.split, Path(tiktoken_url).read_text("ascii").strip().splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in lines}
