"""Llama, and Mistral, whose config differs only in having a sliding window."""

from typing import Any

from xllm.models.design import Design
from xllm.models.layers import SelfAttention, dense_mlp


def llama(config: Any) -> Design:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bias, window = getattr(config, "attention_bias", False), getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return Design(
        config=config,
        attention=SelfAttention,
        mlp=dense_mlp,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=size,
        attention_scale=size**-0.5,
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        activation=getattr(config, "hidden_act", "silu"),
    )
