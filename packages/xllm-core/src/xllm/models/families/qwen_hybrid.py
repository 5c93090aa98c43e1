"""Qwen3.5 and Qwen3-Next: Gated DeltaNet, with gated attention in every fourth layer."""

from functools import partial
from typing import Any

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.backend.ops.gate import GateSpec
from xllm.models.builder import Builder
from xllm.models.families.qwen import has_experts, qwen3
from xllm.models.layers.delta_net import GatedDeltaNet, InterleavedDeltaNet, delta_net_state
from xllm.models.layers.experts import Mixture
from xllm.models.layers.mlp import Mlp, dense_mlp
from xllm.models.spec import Design, LayerSpec, Mixer, layer_type_of, usual_layer


def qwen3_5(config: Any) -> Design:
    layer = partial(_layer, GatedDeltaNet)
    return evolve(qwen3(config), layer=layer, output_gate=True, norm_offset=1.0)


def qwen3_5_moe(config: Any) -> Design:
    return evolve(qwen3_5(config), mlp=lambda design, build, layer: _experts(design, build))


def qwen3_next(config: Any) -> Design:
    def mlp(design: Design, build: Builder, layer: int) -> nn.Module:
        if not has_experts(config, layer):
            return dense_mlp(design, build, layer)
        return _experts(design, build, normalize=config.norm_topk_prob)

    return evolve(qwen3_5(config), layer=partial(_layer, InterleavedDeltaNet), mlp=mlp)


class _GatedSharedExpert(nn.Module):
    """An MLP for every token, weighted by a gate of its own."""

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        config = design.config
        inner_size = config.shared_expert_intermediate_size
        self.mlp = Mlp(design, build.within("shared_expert"), inner_size)
        self.weight = build.unquantized().linear(config.hidden_size, {"shared_expert_gate": 1})
        self.gate = build.backend.make(GateSpec(function="sigmoid"))

    def forward(self, x: Tensor) -> Tensor:
        return self.gate(self.weight(x), self.mlp(x))


def _layer(delta_net: Mixer, design: Design, index: int) -> LayerSpec:
    config = design.config
    if layer_type_of(config, index, "linear_attention", "full_attention") == "full_attention":
        return usual_layer(design, index)
    state = delta_net_state(config)
    return LayerSpec(
        mixer=delta_net, mlp=design.mlp, cache=state, rope=None, mixer_name="linear_attn"
    )


def _experts(design: Design, build: Builder, *, normalize: bool = True) -> nn.Module:
    config = design.config
    build = build.within("mlp")
    router = RouterSpec(
        experts=config.num_experts, chosen=config.num_experts_per_tok, normalize=normalize
    )
    shared = _GatedSharedExpert(design, build)
    return Mixture(design, build, router, config.moe_intermediate_size, shared=shared)
