"""A small config of awkward sizes for each architecture and each of its variants."""

from support.checkpoints import write_checkpoint

LONG = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
WINDOW = {"sliding_window": 37}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.1] * 10,
    "long_factor": [1 + i / 3 for i in range(10)],
}
DEEPSEEK = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 22,
    "qk_rope_head_dim": 10,
    "qk_nope_head_dim": 14,
    "v_head_dim": 19,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 21,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "n_group": 4,
    "topk_group": 2,
    "head_dim": 10,
}
SPARSE = DEEPSEEK | {
    "q_lora_rank": 26,
    "index_topk": 29,
    "index_head_dim": 18,
    "index_n_heads": 25,  # with few, many scores are exactly 0, and Transformers breaks ties anyhow
}
YARN = {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.9, **LONG}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 19,
    "head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1]},
}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 27,
}
GRANITE_HYBRID = GRANITE | {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_intermediate_size": 33,
    "mamba_n_heads": 6,
    "mamba_d_state": 13,
}
NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "num_hidden_layers": 4,
    "mamba_num_heads": 6,
    "mamba_head_dim": 19,
    "n_groups": 3,
    "ssm_state_size": 13,
    "n_routed_experts": 6,
    "moe_intermediate_size": 21,
    "moe_shared_expert_intermediate_size": 27,
    "routed_scaling_factor": 1.5,
}
LFM = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
V3_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "routed_scaling_factor": 1.5,
}
MINISTRAL = {
    "rope_parameters": YARN
    | {"factor": 64.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.4}
}
GEMMA4 = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 419,
    "hidden_size_per_layer_input": 9,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 2.5,
}
LLAMA4 = {
    "no_rope_layers": [1, 0],
    "moe_layers": [1],
    "num_local_experts": 5,
    "intermediate_size_mlp": 41,
    "attention_chunk_size": 37,
    "floor_scale": 16,
    "attn_scale": 0.4,
}

RECURRENT = {
    "qwen3_5_text": DELTA_NET | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS,
    "qwen3_next": DELTA_NET
    | QWEN_EXPERTS
    | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_parameters": None},
    "granitemoehybrid": GRANITE_HYBRID | EXPERTS,
    "granitemoehybrid with RoPE, biases and no experts": GRANITE_HYBRID
    | {"position_embedding_type": "rope", "num_local_experts": 0, "mamba_proj_bias": True},
    "nemotron_h": NEMOTRON,
    "nemotron_h with latent experts": NEMOTRON
    | {"moe_latent_size": 23, "mlp_bias": True, "time_step_limit": (0.4, 1.1)},
    "lfm2": LFM | {"block_multiple_of": 7, "conv_bias": True},
}

FAMILIES = {
    "llama": {},
    "llama with biases, tied": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "llama with gelu": {"hidden_act": "gelu", "num_key_value_heads": 6},
    "llama with linear RoPE": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    },
    "llama with YaRN": {"rope_parameters": {"rope_type": "yarn", **LONG}},
    "llama with llama3 RoPE": {
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **LONG,
        }
    },
    "mistral": WINDOW,
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, **WINDOW},
    "qwen3": {"tie_word_embeddings": True},
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, **WINDOW},
    "gemma2": {
        "query_pre_attn_scalar": 30,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.5,
        **WINDOW,
    },
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 30,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        },
        **WINDOW,
    },
    "phi3": {"partial_rotary_factor": 0.6, **WINDOW},
    "phi3 with LongRoPE": {
        "hidden_size": 120,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 512,
    },
    "granite": GRANITE,
    "glm4": {},
    "granitemoe": GRANITE | EXPERTS,
    "mixtral": EXPERTS | WINDOW,
    "mixtral with gelu": EXPERTS | {"hidden_act": "gelu"},
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 33,
        "mlp_only_layers": [0],
    },
    "qwen3_moe with gelu_tanh": {
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 33,
        "norm_topk_prob": True,
        "hidden_act": "gelu_pytorch_tanh",
    },
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v2 with groups and YaRN": DEEPSEEK
    | {"q_lora_rank": 26, "topk_method": "group_limited_greedy", "rope_parameters": YARN},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 26, "rope_parameters": YARN, "attention_bias": True},
    "deepseek_v32": SPARSE | {"rope_parameters": YARN},
    "glm_moe_dsa": SPARSE | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2},
    "glm4_moe": V3_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": DEEPSEEK | {"q_lora_rank": 26, "mlp_layer_types": ["sparse", "dense"]},
    "minimax_m2": EXPERTS | {"rotary_dim": 10},
    "olmo3": WINDOW
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "yarn", **LONG},
        },
    },
    "ministral3": MINISTRAL,
    "gpt_oss": EXPERTS
    | WINDOW
    | {
        "intermediate_size": 54,  # a square stack, as in the published models
        "swiglu_limit": 0.7,
        "rope_parameters": {"rope_type": "yarn", "truncate": False, **LONG},
    },
    "gemma4_text": GEMMA4,
    "gemma4_text with experts, and keys as values": WINDOW
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 21,
    },
    "llama4_text": LLAMA4,
    **RECURRENT,
}


def write_family(folder, family, **changes):
    """A checkpoint of one of `FAMILIES`, whose name starts with its `model_type`."""
    model_type = family.split()[0]
    return write_checkpoint(folder, model_type, **FAMILIES[family] | changes)
