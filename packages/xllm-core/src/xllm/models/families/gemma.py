"""Gemma 2, and Gemma 3's text model."""

from typing import Any

from attrs import evolve

from xllm.errors import CheckpointError
from xllm.models.families.llama import llama
from xllm.models.spec import Design, Norms

NORMS = Norms(
    before_attention="input_layernorm",
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def gemma2(config: Any) -> Design:
    return evolve(
        _gemma(config),
        soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
    )


def gemma3(config: Any) -> Design:
    _refuse(config, "attn_logit_softcapping", "final_logit_softcapping")
    return evolve(_gemma(config), qk_norm=True)


def _gemma(config: Any) -> Design:
    _refuse(config, "use_bidirectional_attention")
    return evolve(
        llama(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        activation=config.hidden_activation,
        norms=NORMS,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
    )


def _refuse(config: Any, *settings: str) -> None:
    for setting in settings:
        if getattr(config, setting, None):
            raise CheckpointError(f"a {config.model_type} model with {setting} is not supported")
