"""GGUF files of the small checkpoints, laid out as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.checkpoints import BOS, EOS, editing_tensors, write_checkpoint

WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}
"""Sizes that the K-quants fit. Two ranks cut their blocks in half."""

_ARCHITECTURES = {
    **dict.fromkeys(["llama", "mixtral"], gguf.MODEL_ARCH.LLAMA),
    "ministral3": gguf.MODEL_ARCH.MISTRAL3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "value_length": "head_dim",
    "layer_norm_rms_eps": "rms_norm_eps",
    "sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "ssm_conv_kernel": "linear_conv_kernel_dim",
    "ssm_state_size": "linear_key_head_dim",
    "ssm_group_count": "linear_num_key_heads",
    "ssm_time_step_rank": "linear_num_value_heads",
}
_SCALES_IN_A_BLOCK = {
    Type.Q2_K: slice(-4, None),
    Type.Q3_K: slice(-2, None),
    Type.Q4_K: slice(4),
    Type.Q5_K: slice(4),
    Type.Q6_K: slice(-2, None),
    Type.IQ4_NL: slice(2),
}


def encode(weight, kind):
    """The gguf package's quantization or, for a type that it only reads, random blocks."""
    if kind not in _SCALES_IN_A_BLOCK:
        return gguf.quantize(weight, kind)

    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(abs(int(weight.sum() * 1e3)))
    blocks = random.integers(256, size=(weight.size // size, block_bytes), dtype=np.uint8)
    scales = blocks[:, _SCALES_IN_A_BLOCK[kind]].view(np.float16)
    # A minimum of this size centres the weights.
    centred = [1, {Type.Q2_K: 1.5, Type.Q4_K: 7.5}.get(kind, 15.5)][: scales.shape[1]]
    scales[:] = random.uniform(0.8, 1.2, scales.shape) * centred
    scales *= weight.std() / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(len(weight), -1)


def write_gguf(folder, path, type_of=lambda name: Type.F32, edit=None, **options):
    """Converts a checkpoint, whose matrices then become those that the file holds.

    `edit` gets the writer before it writes.
    """
    config = AutoConfig.from_pretrained(folder)
    config.allow_global_per_layer_attribute_access = True
    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **options)
    for key, name in _SETTINGS.items():
        if getattr(config, name, None):
            getattr(writer, f"add_{key}")(getattr(config, name))
    _add_rope(writer, config)
    _add_tokenizer(writer, folder)
    if config.model_type == "gemma4_text":
        _add_gemma4_layers(writer, config)
    if config.model_type == "qwen3_5_text":
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    stacks = {}
    with editing_tensors(folder) as tensors:
        for name in sorted(tensors):
            weight = tensors[name].float().numpy()
            kind = type_of(name) if weight.ndim == 2 else Type.F32
            stored = encode(weight, kind)
            tensors[name] = torch.from_numpy(gguf.dequantize(stored, kind).copy())

            stack = re.sub(r"experts\.\d+", "experts", name)
            stack = stack.replace("dt_bias", "dt_proj.bias").replace("_scalar", "_scalar.weight")
            stack = stack.replace("block_sparse_moe.experts", "feed_forward.experts")
            stack = stack.removeprefix("model.") if "feed_forward" in stack else stack
            target = names.get_name(stack, try_suffixes=(".weight", ".bias"))
            stacks.setdefault((target, kind), []).append(_as_in_llama_cpp(config, name, stored))

    for (name, kind), parts in stacks.items():
        writer.add_tensor(name, np.stack(parts) if "_exps" in name else parts[0], raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_pair(folder, type_of, model_type="llama", **changes):
    """A wide checkpoint, and its GGUF file."""
    source = write_checkpoint(folder / "source", model_type, **WIDE | changes)
    return source, write_gguf(source, folder / "model.gguf", type_of)


def like_q4_k_m(name):
    """With the types that llama.cpp falls back to as well."""
    types = {"v_proj": Type.Q6_K, "embed": Type.Q6_K, "o_proj": Type.Q5_0, "lm_head": Type.Q8_0}
    return next((kind for part, kind in types.items() if part in name), Type.Q4_K)


def _as_in_llama_cpp(config, name, rows):
    if "linear_attn" in name:
        return _as_in_delta_net(config, name, rows)
    if config.model_type in ("gemma2", "gemma3_text", "qwen3_5_text") and "norm" in name:
        return rows + 1
    if config.model_type in ("llama", "mixtral", "ministral3") and re.search("[qk]_proj", name):
        halves = rows.reshape(-1, 2, config.head_dim // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)
    return rows


def _as_in_delta_net(config, name, rows):
    """The key heads take turns among the value heads."""
    if "norm" in name:
        return rows
    size = config.linear_value_head_dim if re.search("qkv|_z|conv|out", name) else 1
    rows = rows.T if "out_proj" in name else rows.squeeze()
    others, values = np.split(rows, [-config.linear_num_value_heads * size])
    values = values.reshape(config.linear_num_key_heads, -1, size, *rows.shape[1:]).swapaxes(0, 1)
    rows = np.concatenate([others, values.reshape(-1, *rows.shape[1:])])
    if "A_log" in name:
        return -np.exp(rows)
    return rows.T.copy() if "out_proj" in name else rows


def _add_gemma4_layers(writer, config):
    full_head = config.per_layer_config[config.num_hidden_layers - 1].head_dim
    shared = config.num_kv_shared_layers
    inner = config.intermediate_size
    writer.add_feed_forward_length(
        [inner] * (config.num_hidden_layers - shared) + [2 * inner] * shared
    )
    writer.add_sliding_window_pattern([each == "sliding_attention" for each in config.layer_types])
    writer.add_key_length(full_head)
    writer.add_key_length_swa(config.head_dim)
    rotates = np.arange(full_head // 2) < full_head // 8
    writer.add_tensor("rope_freqs.weight", np.where(rotates, 1, 1e30).astype(np.float32))


def _add_rope(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    scheme = rope["rope_type"]
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config.head_dim * rope.get("partial_rotary_factor", 1)))
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if original := rope.get("original_max_position_embeddings", config.max_position_embeddings):
        writer.add_rope_scaling_orig_ctx_len(original)

    if scheme in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scheme))
        writer.add_rope_scaling_factor(rope["factor"])
    if "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    if scheme == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        scaled, _ = ROPE_INIT_FUNCTIONS[scheme](config)
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    if scheme == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS[scheme](config)[1])
        for length in ("short", "long"):
            factors = np.array(rope[f"{length}_factor"], np.float32)
            writer.add_tensor(f"rope_factors_{length}.weight", factors)


def _add_tokenizer(writer, folder):
    source = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = source["model"]["vocab"]
    special = {token["id"] for token in source["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [kinds.CONTROL if token in special else kinds.NORMAL for token in range(len(vocabulary))]
    )
    writer.add_token_merges([" ".join(pair) for pair in source["model"]["merges"]])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)
    writer.add_chat_template((folder / "chat_template.jinja").read_text())
