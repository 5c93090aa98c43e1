"""The config.json and generation_config.json that a GGUF file's metadata stands for."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import gguf

from xllm.checkpoint.gguf.blocks import FLOAT_TYPES
from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.gguf.tensors import read_entry
from xllm.checkpoint.quantize import widened
from xllm.config import dtype_name
from xllm.errors import CheckpointError, describe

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
    *("<end_of_turn>", "<eos>"),
}
_FLOAT32_DIGITS = 7


def model_settings(file: GgufFile) -> Settings:
    kind = file.get("general.type", "model")
    if kind != "model":
        raise CheckpointError(f"{file.name} is a GGUF file of the type {kind!r}, and not a model")
    if file.architecture not in _FAMILIES:
        raise CheckpointError(
            f"{file.name} has the architecture {file.architecture!r}; "
            f"from GGUF files xllm reads these: {', '.join(_FAMILIES)}"
        )

    try:
        return _FAMILIES[file.architecture](file)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise CheckpointError(
            f"the metadata of {file.name} is invalid: {describe(error)}"
        ) from error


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


def _decoder(file: GgufFile, model_type: str) -> Settings:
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
        "intermediate_size": file.setting("feed_forward_length"),
        "num_hidden_layers": file.setting("block_count"),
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


def _divided(file: GgufFile, short: str, long: str, original: int, context: int) -> Settings:
    def divisors(name: str) -> list[float]:
        if f"{name}.weight" not in file.entries:
            raise CheckpointError(f"{file.name} lacks the tensor {name}.weight")
        return widened(read_entry(file.entries[f"{name}.weight"])).tolist()

    return {
        "rope_type": "longrope",
        "short_factor": divisors(short),
        "long_factor": divisors(long),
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


def _window(file: GgufFile) -> int | None:
    return file.setting("attention.sliding_window", 0) or None


def _llama(file: GgufFile) -> Settings:
    """Mistral and Mixtral go by this name too."""
    if file.setting("expert_count", 0):
        return _decoder(file, "mixtral") | {
            "num_local_experts": file.setting("expert_count"),
            "num_experts_per_tok": file.setting("expert_used_count"),
        }
    return _decoder(file, "llama") | {"mlp_bias": "blk.0.ffn_up.bias" in file.entries}


def _mistral3(file: GgufFile) -> Settings:
    gain = file.setting("attention.temperature_scale", 0)
    settings = _decoder(file, "ministral3" if gain else "mistral")
    if gain:
        settings["rope_parameters"] |= {
            "llama_4_scaling_beta": gain,
            "original_max_position_embeddings": file.setting(
                "rope.scaling.original_context_length"
            ),
        }
    return settings | {"sliding_window": None}


def _qwen3_moe(file: GgufFile) -> Settings:
    return _decoder(file, "qwen3_moe") | {
        "num_experts": file.setting("expert_count"),
        "num_experts_per_tok": file.setting("expert_used_count"),
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma(file: GgufFile, model_type: str, period: int, layers_of_27b: int) -> Settings:
    """The last layer of each period has no window.

    No file has the attention's scale, which differs in the largest model.
    """
    settings = _decoder(file, model_type)
    if settings["dtype"] == "float16":  # which its activations overflow
        settings["dtype"] = "bfloat16"
    layers = settings["num_hidden_layers"]
    narrow_head = settings["hidden_size"] // settings["num_attention_heads"]

    pattern = file.setting("attention.sliding_window_pattern", period if _window(file) else 1)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern != 0 for layer in range(layers)]
    return settings | {
        "query_pre_attn_scalar": narrow_head if layers == layers_of_27b else settings["head_dim"],
        "sliding_window": _window(file),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern],
        "attn_logit_softcapping": file.setting("attn_logit_softcapping", None),
        "final_logit_softcapping": file.setting("final_logit_softcapping", None),
    }


def _gemma3(file: GgufFile) -> Settings:
    settings = _gemma(file, "gemma3_text", period=6, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10_000.0)}
    ropes = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
    return settings | {"rope_parameters": ropes}


def _phi3(file: GgufFile) -> Settings:
    return _decoder(file, "phi3") | {
        "sliding_window": _window(file),
        "original_max_position_embeddings": file.setting("rope.scaling.original_context_length"),
    }


_FAMILIES: dict[str, Callable[[GgufFile], Settings]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda file: _decoder(file, "qwen2"),
    "qwen3": lambda file: _decoder(file, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "gemma2": lambda file: _gemma(file, "gemma2", period=2, layers_of_27b=46),
    "gemma3": _gemma3,
    "phi3": _phi3,
}
