"""GLM-4."""

from typing import Any

from attrs import evolve

from xllm.models.families.llama import llama
from xllm.models.spec import Design, Norms


def glm4(config: Any) -> Design:
    norms = Norms(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    return evolve(
        llama(config), rope_interleaved=True, out_bias=False, fused_gate_up=True, norms=norms
    )
