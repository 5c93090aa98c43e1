"""OLMo 3, whose norms follow the attention and the MLP."""

from typing import Any

from attrs import evolve

from xllm.models.families.llama import llama
from xllm.models.layers.attention import WideNormAttention
from xllm.models.spec import Design, Norms

_NORMS = Norms(
    before_attention=None,
    after_attention="post_attention_layernorm",
    before_mlp=None,
    after_mlp="post_feedforward_layernorm",
)


def olmo3(config: Any) -> Design:
    return evolve(llama(config), attention=WideNormAttention, norms=_NORMS)
