"""DeepSeek-V2 and V3: latent attention, shared experts and grouped routing."""

import math
from typing import Any

from attrs import evolve
from torch import nn

from xllm.backend import RouterSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.design import Design
from xllm.models.experts import Mixture
from xllm.models.families.llama import llama
from xllm.models.latent import LatentAttention
from xllm.models.layers import Mlp, dense_mlp


def deepseek_v2(config: Any) -> Design:
    if config.topk_method not in ("greedy", "group_limited_greedy"):
        raise CheckpointError(
            f"DeepSeek-V2 with topk_method {config.topk_method!r} is not supported"
        )
    groups = (
        {}
        if config.topk_method == "greedy"
        else {"groups": config.n_group, "chosen_groups": config.topk_group}
    )
    return _deepseek(config, None, normalize=False, **groups)


def deepseek_v3(config: Any) -> Design:
    groups = {"groups": config.n_group, "chosen_groups": config.topk_group, "group_judges": 2}
    design = _deepseek(
        config,
        "gate.e_score_correction_bias",
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        **groups,
    )
    return evolve(design, rope_interleaved=config.rope_interleave)


def _deepseek(config: Any, bias: str | None, **routing: Any) -> Design:
    spec = RouterSpec(
        experts=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        scale=config.routed_scaling_factor,
        **routing,
    )

    def mlp(design: Design, build: Builder, layer: int) -> nn.Module:
        if layer < config.first_k_dense_replace:
            return dense_mlp(design, build, layer)
        build, inner = build.within("mlp"), config.moe_intermediate_size
        shared = Mlp(design, build.within("shared_experts"), inner * config.n_shared_experts)
        return Mixture(design, build, spec, inner, bias=bias, shared=shared)

    rope = config.rope_parameters
    yarn_gain = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(
        max(rope.get("factor") or 1, 1)
    )
    return evolve(
        llama(config),
        attention=LatentAttention,
        mlp=mlp,
        kv_heads=1,
        head_size=config.kv_lora_rank + config.qk_rope_head_dim,
        attention_scale=(config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * yarn_gain**2,
        rope_size=config.qk_rope_head_dim,
        rope_interleaved=True,
    )
