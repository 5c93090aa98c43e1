"""MiniMax-M2."""

from typing import Any

from attrs import evolve
from torch import nn

from xllm.backend import RouterSpec
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.attention import WideNormAttention
from xllm.models.layers.experts import Mixture
from xllm.models.spec import Design


def minimax_m2(config: Any) -> Design:
    return evolve(llama(config), attention=WideNormAttention, mlp=_experts)


def _experts(design: Design, build: Builder, layer: int) -> nn.Module:
    config = design.config
    router = RouterSpec(
        experts=config.num_local_experts, chosen=config.num_experts_per_tok, scoring="sigmoid"
    )
    build = build.within("block_sparse_moe")
    return Mixture(design, build, router, config.intermediate_size, bias="e_score_correction_bias")
