"""A tiny random checkpoint of any causal type in Transformers, shrunk from its default config."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.checkpoints import VOCAB, randomize

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 5_000_000

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size embedding_size word_embed_proj_dim input_embedding_size output_embedding_size",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim dff ffn_hidden_size n_inner
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size
        mlp_intermediate_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank""",
    16: """head_dim v_head_dim global_head_dim kv_channels swa_head_dim index_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank
        mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size mamba_chunk_size chunk_size
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    11: "sliding_window attention_chunk_size index_topk",
    4: """num_hidden_layers num_layers decoder_layers num_attention_heads decoder_attention_heads
        encoder_attention_heads encoder_layers linear_num_value_heads index_n_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts n_group
        linear_num_key_heads mamba_n_groups n_groups""",
    1: "topk_group first_k_dense_replace num_dense_layers depth",
    0: "num_kv_shared_layers",
    256: "max_position_embeddings max_target_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= {"is_decoder": True, "is_encoder_decoder": False}
_SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SPARSE = {"index_n_heads": 32}  # with few, scores tie at 0, and Transformers breaks ties anyhow
_CHANGES = {
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma4_assistant": {
        "text_config": {
            "model_type": "gemma4_text",
            **{name: _SMALL[name] for name in ("vocab_size", "hidden_size", "intermediate_size")},
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "num_hidden_layers": 2,
        }
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "kolibri1_1": {"index_num_heads": 2, "num_hidden_layers": 5},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 8},
    "roc_bert": {"pronunciation_embed_dim": 8, "shape_embed_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # loading would zero that token's row
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type needs besides, since its defaults do not fit those sizes."""

_NOT_SHRUNK = ("dots3_note",)
"""Their configs alone get them refused."""


def _shrunk(config_class):
    """The settings that make a config small."""
    fields = {field.name for field in dataclasses.fields(config_class)}
    renamed = {config_class.attribute_map.get(name, name): size for name, size in _SMALL.items()}
    settings = {name: size for name, size in (renamed | _SMALL).items() if name in fields}
    if "kv_lora_rank" in settings:  # latent attention has no groups of heads
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4

    if config_class.sub_configs and "text_config" not in _CHANGES.get(config_class.model_type, {}):
        default = config_class()
        for name in config_class.sub_configs:
            if part := getattr(default, name, None):
                settings[name] = _shrunk(type(part)) | _CHANGES.get(part.model_type, {})
    return settings


def tiny_config(model_type):
    config_class = CONFIG_MAPPING[model_type]
    if model_type in _NOT_SHRUNK:
        return config_class()
    return config_class(**_shrunk(config_class) | _CHANGES.get(model_type, {}))


def tiny_model(config):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config, **options).num_parameters()
    assert parameters < _MOST_PARAMETERS, f"the config was not shrunk: {parameters} parameters"

    torch.manual_seed(0)
    model = randomize(AutoModelForCausalLM.from_config(config, **options))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.LayerNorm) and "norm" not in name:
            module.weight.data += 1  # as `randomize` does for the others
    return model.eval()
