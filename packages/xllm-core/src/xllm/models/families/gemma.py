"""Gemma 3's text model."""

from typing import Any

from attrs import evolve

from xllm.errors import CheckpointError
from xllm.models.families.llama import llama
from xllm.models.spec import Design, Norms


def gemma3(config: Any) -> Design:
    for setting in (
        "final_logit_softcapping",
        "attn_logit_softcapping",
        "use_bidirectional_attention",
    ):
        if getattr(config, setting, None):
            raise CheckpointError(f"Gemma 3 with {setting} is not supported")
    return evolve(
        llama(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        activation=config.hidden_activation,
        qk_norm=True,
        norms=Norms(
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
    )
