"""GLM-4, and the later ones with DeepSeek-V3's experts or V3.2's sparse attention."""

from typing import Any

from attrs import evolve

from xllm.models.families.deepseek import listed_dense_layers, v3_experts, v3_with, v32_with
from xllm.models.families.llama import llama
from xllm.models.spec import Design, Norms


def glm4(config: Any) -> Design:
    norms = Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    return evolve(
        llama(config), rope_interleaved=True, out_bias=False, fused_gate_up=True, norms=norms
    )


def glm4_moe(config: Any) -> Design:
    mlp = v3_experts(config, dense_layers=range(config.first_k_dense_replace))
    return evolve(llama(config), out_bias=False, qk_norm=config.use_qk_norm, mlp=mlp)


def glm4_moe_lite(config: Any) -> Design:
    return v3_with(config, listed_dense_layers(config))


def glm_moe_dsa(config: Any) -> Design:
    reusing = {layer for layer, kind in enumerate(config.indexer_types) if kind == "shared"}
    return evolve(v32_with(config, reusing), indexer_rope_interleaved=True)
