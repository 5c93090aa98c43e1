"""All the ways in which a family differs from the shared decoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

from attrs import Factory, frozen
from torch import nn

from xllm.backend import AttentionSpec
from xllm.models.builder import Builder


class Norms(NamedTuple):
    """The names of a block's norms in the checkpoint."""

    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


@frozen(kw_only=True)
class Design:
    config: Any
    attention: Callable[["Design", Builder], nn.Module]
    """Makes a layer's attention, which is called with its input and a function that rotates and attends."""
    mlp: Callable[["Design", Builder, int], nn.Module]
    """Makes the MLP of the layer with this number."""
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    windows: tuple[int | None, ...]
    soft_cap: float | None = None
    rope_size: int | None = None
    """The size of the heads that RoPE sees, if the cache has others."""
    rope_interleaved: bool = False
    """Whether the checkpoint rotates neighbouring channels, not the halves of a head."""
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    fused_qkv: bool = False
    fused_gate_up: bool = False
    activation: str = "silu"
    qk_norm: bool = False
    norms: Norms = Factory(Norms)
    norm_offset: float = 0.0
    """Added to every norm's weight."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def attention_spec(self, page_size: int, context: int) -> AttentionSpec:
        return AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.attention_scale,
            page_size=page_size,
            max_context=context,
            windows=self.windows,
            soft_cap=self.soft_cap,
        )
