"""Llama, and Mistral, whose config differs only in having a sliding window."""

from typing import Any

from xllm.checkpoint.saved import is_own_setting
from xllm.models.layers.attention import SelfAttention
from xllm.models.layers.mlp import dense_mlp
from xllm.models.spec import Design


def llama(config: Any) -> Design:
    """The design that every other family starts from."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention_bias = bool(_own_setting(config, "attention_bias"))
    return Design(
        config=config,
        attention=SelfAttention,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        attention_scale=head_size**-0.5,
        windows=sliding_windows(config),
        qkv_bias=attention_bias,
        out_bias=attention_bias,
        mlp=dense_mlp,
        activation=getattr(config, "hidden_act", "silu"),
        mlp_bias=bool(_own_setting(config, "mlp_bias")),
    )


def sliding_windows(config: Any) -> tuple[int | None, ...]:
    """Where a config lists no layer types, its window is every layer's."""
    window = _own_setting(config, "sliding_window")
    layer_types = getattr(config, "layer_types", None)
    if not layer_types:
        return (window,) * int(config.num_hidden_layers)
    return tuple(window if each == "sliding_attention" else None for each in layer_types)


def _own_setting(config: Any, name: str) -> Any:
    """`None` for another family's setting that config.json has kept, which Transformers ignores."""
    return getattr(config, name, None) if is_own_setting(config, name) else None
