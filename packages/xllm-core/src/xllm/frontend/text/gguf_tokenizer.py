"""The tokenizer that a GGUF file's metadata describes.

A file has the vocabulary, but only names the rules that cut text into words. So those are here.
"""

from pathlib import Path
from typing import NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from xllm.checkpoint.gguf.file import GgufFile
from xllm.errors import CheckpointError
from xllm.frontend.text.tokenizer import Pretrained

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}

_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2_WORDS = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    """GPT-4's rule, with numbers of up to so many digits."""
    word = rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+"
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, ending: str = "") -> str:
    """GPT-4o's rule, in which a capital starts a word."""
    word = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Rules(NamedTuple):
    """Those of a byte-level vocabulary."""

    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before has left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges say."""
    adds_bos: bool = False
    """Unless the file says."""
    composes: bool = False
    """Whether text is normalized to NFC."""


_LLAMA3 = _Rules((_words(3),), whole_words=True, adds_bos=True)
_QWEN2 = _Rules((_words(1),), composes=True)
_TEKKEN = _Rules((_cased_words(1),), whole_words=True, adds_bos=True)
_RULES = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3", "falcon3"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    "qwen35": _QWEN2._replace(patterns=(_words(1, r"\p{L}\p{M}"),)),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Rules((_words(3),))),
    "gpt-4o": _Rules((_cased_words(3, f"(?i:{_CONTRACTION})?"),)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Rules((r"\p{N}", _GPT2_WORDS))),
    "gpt-2": _Rules((_GPT2_WORDS,)),
}


def gguf_tokenizer(path: Path) -> Pretrained:
    file = GgufFile(path)
    tokens: list[str] = file.get("tokenizer.ggml.tokens")
    kinds: list[int] = file.get("tokenizer.ggml.token_type")
    while kinds[-1] == TokenType.UNUSED:  # they only pad the vocabulary to the table's size
        kinds.pop()
    vocabulary = {token: index for index, token in enumerate(tokens[: len(kinds)])}

    ids = {
        name: file.get(f"tokenizer.ggml.{key}_token_id", None)
        for key, name in _NAMED_TOKENS.items()
    }
    ids = {name: index for name, index in ids.items() if index in range(len(kinds))}
    codec, adds_bos = _codec(file, vocabulary)
    codec.add_tokens(_added_tokens(file, tokens, kinds))

    before = ["bos"] if file.get("tokenizer.ggml.add_bos_token", adds_bos) else []
    after = ["eos"] if file.get("tokenizer.ggml.add_eos_token", False) else []
    frame = [
        {"id": name, "ids": [ids[name]], "tokens": [tokens[ids[name]]]} for name in before + after
    ]
    codec.post_processor = TemplateProcessing([*before, "$A", *after], special_tokens=frame)

    named = {f"{name}_token": tokens[index] for name, index in ids.items()}
    return Pretrained(codec, _chat_templates(file), named, ids.get("eos"))


def _codec(file: GgufFile, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """The tokenizer of ordinary text, and whether its kind starts a text with BOS."""
    model = file.get("tokenizer.ggml.model")
    if model == "llama":
        merges = _merges_by_score(vocabulary, file.get("tokenizer.ggml.scores"))
        return _sentencepiece(file, vocabulary, merges), True
    if model == "gemma4":
        return _sentencepiece(file, vocabulary, _listed_merges(file)), True
    if model != "gpt2":
        raise CheckpointError(f"it is of the kind {model!r}; xllm reads llama, gemma4 and gpt2")

    name = file.get("tokenizer.ggml.pre", None)
    if name not in _RULES:
        raise CheckpointError(
            f"its pre-tokenizer is {name!r}, and xllm has these: {', '.join(_RULES)}; "
            "set tokenizer to the model's original repository"
        )
    return _byte_level(vocabulary, _listed_merges(file), _RULES[name]), _RULES[name].adds_bos


def _byte_level(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], rules: _Rules
) -> Tokenizer:
    codec = Tokenizer(BPE(vocabulary, merges, ignore_merges=rules.whole_words))
    if rules.composes:
        codec.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    codec.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    codec.decoder = decoders.ByteLevel()
    return codec


def _sentencepiece(
    file: GgufFile, vocabulary: dict[str, int], merges: list[tuple[str, str]]
) -> Tokenizer:
    unknown = "<unk>" if "<unk>" in vocabulary else None
    codec = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    codec.normalizer = normalizers.Sequence(encoding)
    codec.decoder = decoders.Sequence(decoding)
    return codec


def _listed_merges(file: GgufFile) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in file.get("tokenizer.ggml.merges"))
    return [(left, right) for left, _, right in pairs]


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    best_first = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    return [
        (token[:cut], token[cut:])
        for token in best_first
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _added_tokens(file: GgufFile, tokens: list[str], kinds: list[int]) -> list[AddedToken]:
    """Those that are found before a text is cut. Most of Phi-3's take the spaces after them."""
    is_phi3 = file.architecture == "phi3" and file.get("tokenizer.ggml.model") == "llama"
    return [
        AddedToken(
            token,
            special=kind in _SPECIAL,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, kinds, strict=False)
        if kind in (*_SPECIAL, TokenType.USER_DEFINED)
    ]


def _chat_templates(file: GgufFile) -> dict[str, str]:
    names = file.get("tokenizer.chat_templates", [])
    templates = {name: file.get(f"tokenizer.chat_template.{name}") for name in names}
    if default := file.get("tokenizer.chat_template", None):
        templates["default"] = default
    return templates
