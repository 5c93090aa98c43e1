"""Llama, and Mistral, whose config differs only in having a sliding window."""

from typing import Any

from xllm.models.layers.attention import SelfAttention
from xllm.models.layers.mlp import dense_mlp
from xllm.models.spec import Design


def _own_setting(config: Any, name: str) -> Any:
    """`None` for another family's setting that config.json has kept, which Transformers ignores."""
    return getattr(config, name, None) if hasattr(type(config)(), name) else None


def llama(config: Any) -> Design:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bias = _own_setting(config, "attention_bias") or False
    window = _own_setting(config, "sliding_window")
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
        mlp_bias=_own_setting(config, "mlp_bias") or False,
        activation=getattr(config, "hidden_act", "silu"),
    )
