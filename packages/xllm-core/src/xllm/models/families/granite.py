"""Granite, Granite MoE, and Granite 4's hybrid with Mamba-2."""

import math
from typing import Any

from attrs import evolve
from torch import nn

from xllm.backend import RouterSpec
from xllm.backend.ops.scan import ScanSpec
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.experts import Mixture
from xllm.models.layers.mamba import MambaSpec
from xllm.models.layers.mlp import Mlp
from xllm.models.layers.recurrent import ScanState, require_activation
from xllm.models.spec import Design, LayerSpec, layer_type_of, usual_layer


def granite(config: Any) -> Design:
    return evolve(
        llama(config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def granite_moe(config: Any) -> Design:
    return evolve(granite(config), mlp=_experts)


def granite_hybrid(config: Any) -> Design:
    return evolve(granite(config), layer=_hybrid_layer, mlp=_shared_and_experts, fused_gate_up=True)


def _hybrid_layer(design: Design, index: int) -> LayerSpec:
    config = design.config
    if layer_type_of(config, index, "linear_attention", "full_attention") == "linear_attention":
        return _mamba(config).layer("mamba", design.mlp)
    layer = usual_layer(design, index)
    return layer if config.position_embedding_type == "rope" else evolve(layer, rope=None)


def _mamba(config: Any) -> MambaSpec:
    require_activation(config.model_type, config.hidden_act, "silu", "swish")
    least_step, most_step = config.time_step_limit or (0.0, math.inf)
    scan = ScanSpec(
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        delta_rule=False,
        step_limits=(least_step, most_step),
    )
    return MambaSpec(
        state=ScanState(scan, taps=config.mamba_d_conv),
        conv_bias=config.mamba_conv_bias,
        projection_bias=config.mamba_proj_bias,
        norm_eps=config.rms_norm_eps,
    )


def _shared_and_experts(design: Design, build: Builder, layer: int) -> nn.Module:
    shared = Mlp(design, build.within("shared_mlp"), design.config.shared_intermediate_size)
    return _experts(design, build, layer, shared) if design.config.num_local_experts else shared


def _experts(
    design: Design, build: Builder, layer: int, shared: nn.Module | None = None
) -> nn.Module:
    config = design.config
    return Mixture(
        design,
        build.within("block_sparse_moe"),
        RouterSpec(experts=config.num_local_experts, chosen=config.num_experts_per_tok),
        config.intermediate_size,
        gate="router.layer",
        matrices=("input_linear", "output_linear"),
        shared=shared,
    )
