"""Phi-3."""

from typing import Any

from attrs import evolve

from xllm.models.families.llama import llama
from xllm.models.spec import Design


def phi3(config: Any) -> Design:
    return evolve(llama(config), fused_qkv=True, fused_gate_up=True)
