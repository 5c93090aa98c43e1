"""DeepSeek-V2 and V3: latent attention, shared experts and grouped routing. V3.2 is sparse."""

import math
from collections.abc import Container
from functools import partial
from typing import Any

from attrs import evolve
from torch import nn

from xllm.backend import IndexerSpec, RouterSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.experts import Mixture
from xllm.models.layers.latent import LatentAttention
from xllm.models.layers.mlp import Mlp, dense_mlp
from xllm.models.layers.sparse import IndexedAttention, ReusingAttention
from xllm.models.spec import CacheSpec, Design, LayerSpec, MlpFactory, usual_layer


def deepseek_v2(config: Any) -> Design:
    router = _router(config, normalize=False)
    if config.topk_method == "group_limited_greedy":
        router = evolve(router, groups=config.n_group, chosen_groups=config.topk_group)
    elif config.topk_method != "greedy":
        raise CheckpointError(
            f"DeepSeek-V2 with topk_method {config.topk_method!r} is not supported"
        )
    dense_layers = range(config.first_k_dense_replace)
    return _deepseek(config, _experts(router, None, dense_layers))


def deepseek_v3(config: Any) -> Design:
    return v3_with(config, dense_layers=range(config.first_k_dense_replace))


def deepseek_v32(config: Any) -> Design:
    return v32_with(config, reusing_layers=())


def v32_with(config: Any, reusing_layers: Container[int]) -> Design:
    """`reusing_layers` have no indexer, and attend to the keys that an earlier layer chose."""
    if not config.q_lora_rank:
        raise CheckpointError(f"{config.model_type} needs a q_lora_rank, which its indexer reads")
    if 0 in reusing_layers:
        raise CheckpointError("layer 0 has no indexer, and no earlier layer whose choice to reuse")

    design = _deepseek(config, v3_experts(config, listed_dense_layers(config)))
    return evolve(design, layer=partial(_sparse_layer, reusing_layers))


def listed_dense_layers(config: Any) -> set[int]:
    return {layer for layer, kind in enumerate(config.mlp_layer_types) if kind != "sparse"}


def v3_with(config: Any, dense_layers: Container[int]) -> Design:
    design = _deepseek(config, v3_experts(config, dense_layers))
    return evolve(design, rope_interleaved=config.rope_interleave)


def v3_experts(config: Any, dense_layers: Container[int]) -> MlpFactory:
    router = _router(
        config,
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        groups=config.n_group,
        chosen_groups=config.topk_group,
        group_judges=2,
    )
    return _experts(router, "gate.e_score_correction_bias", dense_layers)


def _router(config: Any, **routing: Any) -> RouterSpec:
    return RouterSpec(
        experts=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        scale=config.routed_scaling_factor,
        **routing,
    )


def _experts(router: RouterSpec, bias: str | None, dense_layers: Container[int]) -> MlpFactory:
    def mlp(design: Design, build: Builder, layer: int) -> nn.Module:
        if layer in dense_layers:
            return dense_mlp(design, build, layer)

        config = design.config
        build = build.within("mlp")
        inner_size = config.moe_intermediate_size
        shared = Mlp(design, build.within("shared_experts"), inner_size * config.n_shared_experts)
        return Mixture(design, build, router, inner_size, bias=bias, shared=shared)

    return mlp


def _deepseek(config: Any, mlp: MlpFactory) -> Design:
    query_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    return evolve(
        llama(config),
        layer=_latent_layer,
        attention=LatentAttention,
        mlp=mlp,
        kv_heads=1,
        head_size=config.kv_lora_rank + config.qk_rope_head_dim,
        attention_scale=query_size**-0.5 * _yarn_gain(config.rope_parameters) ** 2,
        rope_size=config.qk_rope_head_dim,
        rope_interleaved=True,
    )


def _latent_layer(design: Design, index: int, *other_types: str) -> LayerSpec:
    layer = usual_layer(design, index, *other_types)
    assert isinstance(layer.cache, CacheSpec)
    return evolve(layer, cache=evolve(layer.cache, latent_size=design.config.kv_lora_rank))


def _sparse_layer(reusing_layers: Container[int], design: Design, index: int) -> LayerSpec:
    config = design.config
    indexer = IndexerSpec(
        heads=config.index_n_heads, head_size=config.index_head_dim, top_k=config.index_topk
    )
    reuses = index in reusing_layers

    layer = _latent_layer(design, index, "indexed_attention")
    assert isinstance(layer.cache, CacheSpec)
    cache = evolve(layer.cache, indexer=indexer, reuses_choice=reuses)
    return evolve(layer, mixer=ReusingAttention if reuses else IndexedAttention, cache=cache)


def _yarn_gain(rope: dict[str, Any]) -> float:
    factor = max(rope.get("factor") or 1, 1)
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(factor)
