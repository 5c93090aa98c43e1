"""Phi-3."""

from typing import Any

from attrs import evolve

from xllm.models.design import Design
from xllm.models.families.llama import llama


def phi3(config: Any) -> Design:
    return evolve(llama(config), fused_qkv=True, fused_gate_up=True)
