"""Llama 4's text model: chunked attention with RoPE, and full attention without."""

from typing import Any

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.backend.ops.qk_norm import NormEachHead
from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.attention import SelfAttention, TemperedAttention
from xllm.models.layers.context import Context
from xllm.models.layers.experts import Mixture
from xllm.models.layers.mlp import Mlp
from xllm.models.layers.norm import weightless_norm
from xllm.models.spec import Design, LayerSpec, RotarySpec, attention_cache, layer_type_of


def llama4(config: Any) -> Design:
    if config.moe_layers and config.num_experts_per_tok != 1:
        raise CheckpointError("a Llama 4 model with num_experts_per_tok above 1 is not supported")
    return evolve(llama(config), layer=_layer, rope_interleaved=True, mlp=_mlp)


def _layer(design: Design, index: int) -> LayerSpec:
    config = design.config
    cache = attention_cache(design, window=None)
    if layer_type_of(config, index, "full_attention", "chunked_attention") == "chunked_attention":
        cache = evolve(cache, window=config.attention_chunk_size, chunked=True)

    plain = LayerSpec(mixer=SelfAttention, mlp=design.mlp, cache=cache, rope=None)
    if config.no_rope_layers[index]:  # despite the name, 1 means that it has RoPE
        mixer = _NormedAttention if config.use_qk_norm else SelfAttention
        return evolve(plain, mixer=mixer, rope=RotarySpec(head_size=design.head_size))
    return evolve(plain, mixer=_NopeAttention) if config.attn_temperature_tuning else plain


def _mlp(design: Design, build: Builder, layer: int) -> nn.Module:
    build = build.within("feed_forward")
    if layer in design.config.moe_layers:
        return _TopOneMixture(design, build)
    return Mlp(design, build, design.config.intermediate_size_mlp)


class _NormedAttention(SelfAttention):
    """Its queries and keys have a norm without weights, after RoPE."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__(design, build)
        norm = weightless_norm(design, build, design.head_size)
        self.norm = NormEachHead(norm, norm, design.head_size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        q, k = self.norm(*context.rotate(q, k))
        return context.attend(q, k, v)


class _NopeAttention(TemperedAttention):
    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        config = design.config
        spec = QueryTemperatureSpec(gain=config.attn_scale, period=config.floor_scale, offset=1)
        super().__init__(design, build, spec)


class _TopOneMixture(nn.Module):
    """One expert for each token, whose score weights its input and not its result.

    A router around no experts at all does that weighting. The mixture's own router normalizes,
    so it gives the one result a weight of 1.
    """

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        inner_size = design.config.intermediate_size
        choice = RouterSpec(experts=design.config.num_local_experts, chosen=1)
        self.weighting = build.router(evolve(choice, scoring="sigmoid", normalize=False), None)
        self.mixture = Mixture(design, build, choice, inner_size, gate="router")
        self.shared = Mlp(design, build.within("shared_expert"), inner_size)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.mixture.gate(x)
        rows, _, routes = self.weighting.dispatch(x, logits)
        weighted = self.weighting.combine(rows, routes)

        mixed: Tensor = self.mixture.routed(weighted, logits) + self.shared(x)
        return mixed
