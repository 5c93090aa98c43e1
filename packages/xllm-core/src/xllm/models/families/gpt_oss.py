"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.backend.ops.clamped_swiglu import ClampedSwigluSpec
from xllm.backend.ops.expert_affine import ExpertAffineSpec
from xllm.models.builder import Builder, Size
from xllm.models.families.llama import llama
from xllm.models.layers.attention import SelfAttention
from xllm.models.layers.context import Context
from xllm.models.layers.experts import Mixture
from xllm.models.sharding import Split
from xllm.models.spec import CacheSpec, Design, LayerSpec, usual_layer

_GATE_AND_UP = ("experts.{}.gate_proj", "experts.{}.up_proj")
_DOWN = ("experts.{}.down_proj",)


def gpt_oss(config: Any) -> Design:
    return evolve(llama(config), layer=_layer, attention=_SinkAttention, mlp=_mixture)


def _layer(design: Design, index: int) -> LayerSpec:
    layer = usual_layer(design, index)
    assert isinstance(layer.cache, CacheSpec)
    return evolve(layer, cache=evolve(layer.cache, sinks=True))


def _mixture(design: Design, build: Builder, layer: int) -> nn.Module:
    config = design.config
    return Mixture(
        design,
        build.within("mlp"),
        RouterSpec(experts=config.num_local_experts, chosen=config.num_experts_per_tok),
        config.intermediate_size,
        gate="router",
        gate_bias=True,
        experts=_BiasedExperts,
    )


class _SinkAttention(SelfAttention):
    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__(design, build)
        heads, _ = build.shard.heads(design.heads, design.kv_heads)
        sinks = build.read({"sinks": heads}, dtype=torch.float32)
        self.sinks = nn.Buffer(sinks.to(build.backend.target.device))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return context.rotate_and_attend(q, k, v, self.sinks)


class _BiasedExperts(nn.Module):
    def __init__(self, design: Design, build: Builder, count: Split, inner: Split) -> None:
        super().__init__()
        config = design.config
        width = config.hidden_size
        activation = ClampedSwigluSpec(alpha=config.swiglu_alpha, limit=config.swiglu_limit)

        self.gate_up = build.experts(_GATE_AND_UP, count, inner + inner, width)
        self.add_gate_up_bias = _bias_op(build, _GATE_AND_UP, count, inner)
        self.activation = build.backend.make(activation)
        self.down = build.experts(_DOWN, count, width, inner)

        has_first_channel = inner.held[0].start == 0  # the bias counts once in the ranks' sum
        self.add_down_bias = _bias_op(build, _DOWN, count, width) if has_first_channel else None

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        rows = self.add_gate_up_bias(self.gate_up(rows, counts), counts)
        rows = self.down(self.activation(rows), counts)
        return self.add_down_bias(rows, counts) if self.add_down_bias else rows


def _bias_op(
    build: Builder, projections: tuple[str, ...], count: Split, outputs: Size
) -> Callable[[Tensor, Tensor], Tensor]:
    names = [f"{name.format(expert)}.bias" for expert in count.held[0] for name in projections]
    biases = build.read(dict.fromkeys(names, outputs), dtype=torch.float32).view(len(count), -1)
    return build.backend.make(ExpertAffineSpec(), factors=torch.ones(len(count)), biases=biases)
