"""LFM2: gated short convolutions, with attention in a few layers."""

from typing import Any

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import ceil_div
from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.context import Context
from xllm.models.layers.mlp import Mlp
from xllm.models.layers.recurrent import CONV_STATE, ConvState, short_conv
from xllm.models.spec import Design, LayerSpec, Norms, layer_type_of, usual_layer


def lfm2(config: Any) -> Design:
    return evolve(
        llama(config),
        layer=_layer,
        qk_norm=True,
        mlp=_mlp,
        activation="silu",
        norms=Norms("operator_norm", before_mlp="ffn_norm", final="embedding_norm"),
        norm_eps=config.norm_eps,
    )


class GatedConv(nn.Module):
    """A short convolution with a gate before it and one after it."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        width = design.config.hidden_size
        bias = design.config.conv_bias
        channels = build.shard.channels(width)
        own = _state(design.config).on_rank(build.shard)
        self.sizes = [len(channels)] * 3

        self.into = build.linear(width, {"in_proj": channels + channels + channels}, bias=bias)
        self.multiply = build.backend.make(GateSpec(function="identity"))
        self.conv = short_conv(build, "conv", own.conv, channels, bias=bias)
        self.out = build.linear(channels, {"out_proj": width}, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        before, after, x = self.into(x).split_with_sizes(self.sizes, dim=-1)
        mixed = context.recur(self.conv, CONV_STATE, self.multiply(before, x))
        return self.out(self.multiply(after, mixed))


def _state(config: Any) -> ConvState:
    conv = ShortConvSpec(channels=config.hidden_size, taps=config.conv_L_cache, silu=False)
    return ConvState(conv)


def _layer(design: Design, index: int) -> LayerSpec:
    if layer_type_of(design.config, index, "conv", "full_attention") == "full_attention":
        return usual_layer(design, index)
    state = _state(design.config)
    return LayerSpec(mixer=GatedConv, mlp=design.mlp, cache=state, rope=None, mixer_name="conv")


def _mlp(design: Design, build: Builder, layer: int) -> nn.Module:
    config = design.config
    inner_size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        inner_size = int(2 * inner_size / 3)
        if config.block_ffn_dim_multiplier is not None:
            scaled = int(config.block_ffn_dim_multiplier * inner_size)
            inner_size = ceil_div(scaled, config.block_multiple_of) * config.block_multiple_of
    return Mlp(design, build.within("feed_forward"), inner_size)
