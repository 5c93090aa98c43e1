"""The architectures that are read from GGUF: their settings, and their tensors' names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.gguf.restoring import (
    Restore,
    as_stored,
    restore_gemma,
    restore_llama,
    restore_qwen35,
)
from xllm.checkpoint.gguf.settings import Settings, decoder_settings, divisors, window
from xllm.errors import CheckpointError

_NAMES = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_gate_up_exps": "mlp.experts.{}.gate_proj|mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = {
    name: own.replace("mlp.experts", "experts") for name, own in _GEMMA_NAMES.items()
} | {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
_QWEN35_NAMES = _NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv|linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b|linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


class Family(NamedTuple):
    """How to read one of llama.cpp's architectures as Transformers' model."""

    settings: Callable[[GgufFile], Settings]
    """Those of config.json."""
    names: Mapping[str, str] = _NAMES
    """Of each module or single tensor, without its layer. `{}` stands for each expert of a stack,
    and `|` parts two matrices that llama.cpp has fused."""
    restore: Restore = as_stored


def family_of(file: GgufFile) -> Family:
    kind = file.get("general.type", "model")
    if kind != "model":
        raise CheckpointError(f"{file.name} is a GGUF file of the type {kind!r}, and not a model")
    if file.architecture not in _FAMILIES:
        raise CheckpointError(
            f"{file.name} has the architecture {file.architecture!r}; "
            f"from GGUF files xllm reads these: {', '.join(_FAMILIES)}"
        )
    return _FAMILIES[file.architecture]


def _llama(file: GgufFile) -> Settings:
    """Mistral and Mixtral go by this name too."""
    if file.setting("expert_count", 0):
        return decoder_settings(file, "mixtral") | {
            "num_local_experts": file.setting("expert_count"),
            "num_experts_per_tok": file.setting("expert_used_count"),
        }
    return decoder_settings(file, "llama") | {"mlp_bias": "blk.0.ffn_up.bias" in file.entries}


def _mistral3(file: GgufFile) -> Settings:
    gain = file.setting("attention.temperature_scale", 0)
    settings = decoder_settings(file, "ministral3" if gain else "mistral")
    if gain:
        settings["rope_parameters"] |= {
            "llama_4_scaling_beta": gain,
            "original_max_position_embeddings": file.setting(
                "rope.scaling.original_context_length"
            ),
        }
    return settings | {"sliding_window": None}


def _qwen3_moe(file: GgufFile) -> Settings:
    return decoder_settings(file, "qwen3_moe") | _qwen_experts(file)


def _qwen_experts(file: GgufFile) -> Settings:
    return {
        "num_experts": file.setting("expert_count"),
        "num_experts_per_tok": file.setting("expert_used_count"),
        "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen35(file: GgufFile) -> Settings:
    has_experts = file.architecture == "qwen35moe"
    settings = decoder_settings(file, "qwen3_5_moe_text" if has_experts else "qwen3_5_text")
    if has_experts:
        shared = file.setting("expert_shared_feed_forward_length")
        settings |= {**_qwen_experts(file), "shared_expert_intermediate_size": shared}

    layers = range(settings["num_hidden_layers"])
    recurrent = [f"blk.{layer}.ssm_a" in file.entries for layer in layers]
    heads = file.setting("ssm.time_step_rank")
    return settings | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "partial_rotary_factor": settings["rope_parameters"].get("partial_rotary_factor", 1.0),
        "linear_conv_kernel_dim": file.setting("ssm.conv_kernel"),
        "linear_num_key_heads": file.setting("ssm.group_count"),
        "linear_key_head_dim": file.setting("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.setting("ssm.inner_size") // heads,
    }


def _gemma(file: GgufFile, model_type: str, period: int) -> Settings:
    """Unless the file lists those with a window, the last layer of each period has none."""
    settings = decoder_settings(file, model_type)
    if settings["dtype"] == "float16":  # which its activations overflow
        settings["dtype"] = "bfloat16"
    layers = settings["num_hidden_layers"]

    pattern = file.setting("attention.sliding_window_pattern", period if window(file) else 1)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern != 0 for layer in range(layers)]
    return settings | {
        "sliding_window": window(file),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern],
        "attn_logit_softcapping": file.setting("attn_logit_softcapping", None),
        "final_logit_softcapping": file.setting("final_logit_softcapping", None),
    }


def _with_attention_scale(settings: Settings, layers_of_27b: int) -> Settings:
    """No file has it, and it differs in the largest model."""
    narrow_head = settings["hidden_size"] // settings["num_attention_heads"]
    is_27b = settings["num_hidden_layers"] == layers_of_27b
    return settings | {"query_pre_attn_scalar": narrow_head if is_27b else settings["head_dim"]}


def _two_ropes(file: GgufFile, full: Settings) -> Settings:
    local = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10_000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def _gemma2(file: GgufFile) -> Settings:
    return _with_attention_scale(_gemma(file, "gemma2", period=2), layers_of_27b=46)


def _gemma3(file: GgufFile) -> Settings:
    settings = _with_attention_scale(_gemma(file, "gemma3_text", period=6), layers_of_27b=62)
    return settings | _two_ropes(file, settings["rope_parameters"])


def _gemma4(file: GgufFile) -> Settings:
    """Two of its settings may be lists, with a value for each layer."""
    settings = _gemma(file, "gemma4_text", period=6)
    layer_types = settings["layer_types"]
    inner_sizes, kv_heads = (
        np.broadcast_to(settings[name], len(layer_types)).tolist()
        for name in ("intermediate_size", "num_key_value_heads")
    )
    full = layer_types.index("full_attention")

    # The channels that do not rotate have a huge divisor.
    rotating = [divisor == 1 for divisor in divisors(file, "rope_freqs")]
    rope = {
        "rope_type": "proportional",
        "rope_theta": file.setting("rope.freq_base"),
        "partial_rotary_factor": sum(rotating) / len(rotating),
    }
    return settings | {
        **_two_ropes(file, rope),
        "head_dim": file.setting("attention.key_length_swa"),
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.entries,
        "num_kv_shared_layers": file.setting("attention.shared_kv_layers", 0),
        "intermediate_size": inner_sizes[0],
        "use_double_wide_mlp": inner_sizes[-1] != inner_sizes[0],
        "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "enable_moe_block": bool(file.setting("expert_count", 0)),
        "num_experts": file.setting("expert_count", None),
        "top_k_experts": file.setting("expert_used_count", None),
        "moe_intermediate_size": file.setting("expert_feed_forward_length", None),
    }


def _phi3(file: GgufFile) -> Settings:
    return decoder_settings(file, "phi3") | {
        "sliding_window": window(file),
        "original_max_position_embeddings": file.setting("rope.scaling.original_context_length"),
    }


_FAMILIES = {
    "llama": Family(_llama, restore=restore_llama),
    "mistral3": Family(_mistral3, restore=restore_llama),
    "qwen2": Family(partial(decoder_settings, model_type="qwen2")),
    "qwen3": Family(partial(decoder_settings, model_type="qwen3")),
    "qwen3moe": Family(_qwen3_moe),
    "qwen35": Family(_qwen35, _QWEN35_NAMES, restore_qwen35),
    "qwen35moe": Family(_qwen35, _QWEN35_NAMES, restore_qwen35),
    "gemma2": Family(_gemma2, _GEMMA_NAMES, restore_gemma),
    "gemma3": Family(_gemma3, _GEMMA_NAMES, restore_gemma),
    "gemma4": Family(_gemma4, _GEMMA4_NAMES),
    "phi3": Family(
        _phi3, _NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    ),
}
