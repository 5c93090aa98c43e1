"""What GGUF metadata says in every family, in the words of config.json and its like."""

import math
from collections import Counter
from typing import Any

import gguf

from xllm.checkpoint.gguf.blocks import FLOAT_TYPES, read_entry
from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.quantize import widened
from xllm.config import dtype_name
from xllm.errors import CheckpointError

Settings = dict[str, Any]

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
# Most files name only one of the tokens that end a reply. llama.cpp knows the others by sight too.
_ENDS_OF_REPLIES = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "</s>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
}
_FLOAT32_DIGITS = 7


def generation_settings(file: GgufFile) -> Settings:
    sampling = {name: file.get(f"general.sampling.{key}", None) for key, name in _SAMPLING.items()}
    named = [file.get(f"tokenizer.ggml.{name}_token_id", None) for name in ("eos", "eot", "eom")]
    tokens = file.get("tokenizer.ggml.tokens", [])
    kinds = file.get("tokenizer.ggml.token_type", [])
    known = [
        index
        for index, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if token in _ENDS_OF_REPLIES and kind != gguf.TokenType.NORMAL
    ]
    defaults = {name: _as_written(value) for name, value in sampling.items()}
    return {**defaults, "eos_token_id": named + known}


def main_type(file: GgufFile) -> str:
    """The type that most weights have."""
    counts: Counter[str] = Counter()
    for entry in file.entries.values():
        counts[entry.dtype] += math.prod(entry.shape)
    return counts.most_common(1)[0][0]


def _as_written(value: Any) -> Any:
    """0.95 again, from the float32 next to it."""
    return float(f"{value:.{_FLOAT32_DIGITS}g}") if isinstance(value, float) else value


def decoder_settings(file: GgufFile, model_type: str) -> Settings:
    """What all families have."""
    table = file.entries.get("token_embd.weight")
    if table is None:
        raise CheckpointError(f"{file.name} lacks the tensor token_embd.weight")

    width = int(file.setting("embedding_length"))
    heads = int(file.setting("attention.head_count"))
    head_size = file.setting("attention.key_length", width // heads)
    dtype = FLOAT_TYPES.get(main_type(file), FLOAT_TYPES["BF16"])
    return {
        "model_type": model_type,
        "dtype": dtype_name(dtype),
        "vocab_size": table.shape[0],
        "hidden_size": width,
        "intermediate_size": file.setting("feed_forward_length", 0),  # of which experts have none
        "num_hidden_layers": file.setting("block_count") - file.setting("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": file.setting("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": file.setting("context_length"),
        "rms_norm_eps": file.setting("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(file, head_size),
        "attention_bias": "blk.0.attn_q.bias" in file.entries,
        "tie_word_embeddings": "output.weight" not in file.entries,
        "is_causal": file.setting("attention.causal", True),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _rope(file: GgufFile, head_size: int) -> Settings:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 10_000.0)}
    rotating = file.setting("rope.dimension_count", head_size)
    if rotating != head_size:
        rope["partial_rotary_factor"] = rotating / head_size

    context = file.setting("context_length")
    original = file.setting("rope.scaling.original_context_length", context)
    if "rope_freqs.weight" in file.entries:  # Llama 3's scaling, as a divisor for each frequency
        return rope | _divided(file, "rope_freqs", "rope_freqs", context, context)
    if "rope_factors_long.weight" in file.entries:
        return rope | _divided(file, "rope_factors_short", "rope_factors_long", original, context)

    scheme = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear", None))
    if scheme == "none" or not factor:
        return rope
    rope |= {"rope_type": scheme, "factor": factor}
    return rope | _yarn(file, original) if scheme == "yarn" else rope


def divisors(file: GgufFile, name: str) -> list[float]:
    """Those of RoPE's frequencies, which are kept as a tensor."""
    if f"{name}.weight" not in file.entries:
        raise CheckpointError(f"{file.name} lacks the tensor {name}.weight")
    return widened(read_entry(file.entries[f"{name}.weight"])).tolist()


def _divided(file: GgufFile, short: str, long: str, original: int, context: int) -> Settings:
    return {
        "rope_type": "longrope",
        "short_factor": divisors(file, short),
        "long_factor": divisors(file, long),
        "original_max_position_embeddings": original,
        "factor": context / original,
        "attention_factor": file.setting("rope.scaling.attn_factor", 1.0),
    }


def _yarn(file: GgufFile, original: int) -> Settings:
    found = {name: file.setting(f"rope.scaling.{key}", None) for key, name in _YARN.items()}
    yarn = {name: value for name, value in found.items() if value is not None}
    if multiplier := file.setting("rope.scaling.yarn_log_multiplier", None):
        yarn |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    truncate = file.setting("rope.scaling.yarn_truncate", True)
    return {**yarn, "truncate": truncate, "original_max_position_embeddings": original}


def window(file: GgufFile) -> int | None:
    return file.setting("attention.sliding_window", 0) or None
