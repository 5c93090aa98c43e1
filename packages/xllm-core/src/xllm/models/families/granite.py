"""Granite and Granite MoE."""

from typing import Any

from attrs import evolve
from torch import nn

from xllm.backend import RouterSpec
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.experts import Mixture
from xllm.models.spec import Design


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


def _experts(design: Design, build: Builder, layer: int) -> nn.Module:
    config = design.config
    return Mixture(
        design,
        build.within("block_sparse_moe"),
        RouterSpec(experts=config.num_local_experts, chosen=config.num_experts_per_tok),
        config.intermediate_size,
        gate="router.layer",
        matrices=("input_linear", "output_linear"),
    )
