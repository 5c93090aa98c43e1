"""Qwen2, Qwen3, and the mixtures of Qwen3-MoE and Qwen3-VL."""

from functools import partial
from typing import Any

from attrs import evolve
from torch import nn

from xllm.backend import RouterSpec
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.experts import Mixture
from xllm.models.layers.mlp import dense_mlp
from xllm.models.spec import Design


def qwen2(config: Any) -> Design:
    return evolve(llama(config), qkv_bias=True, out_bias=False)


def qwen3(config: Any) -> Design:
    return evolve(llama(config), qk_norm=True)


def qwen3_moe(config: Any) -> Design:
    return evolve(qwen3(config), mlp=partial(_dense_or_experts, normalize=config.norm_topk_prob))


def qwen3_vl_moe(config: Any) -> Design:
    return evolve(qwen3(config), mlp=partial(_dense_or_experts, normalize=True))


def has_experts(config: Any, layer: int) -> bool:
    is_sparse = (layer + 1) % config.decoder_sparse_step == 0
    return is_sparse and layer not in config.mlp_only_layers


def _dense_or_experts(design: Design, build: Builder, layer: int, *, normalize: bool) -> nn.Module:
    config = design.config
    if not has_experts(config, layer):
        return dense_mlp(design, build, layer)

    router = RouterSpec(
        experts=config.num_experts, chosen=config.num_experts_per_tok, normalize=normalize
    )
    return Mixture(design, build.within("mlp"), router, config.moe_intermediate_size)
