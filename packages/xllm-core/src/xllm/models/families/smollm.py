"""SmolLM3: some layers have no positional embedding (NoPE)."""

from typing import Any

from attrs import evolve

from xllm.models.families.llama import llama
from xllm.models.spec import Design, LayerSpec, usual_layer


def smollm3(config: Any) -> Design:
    return evolve(llama(config), layer=_layer)


def _layer(design: Design, index: int) -> LayerSpec:
    layer = usual_layer(design, index)
    has_rope = design.config.no_rope_layers[index]  # despite the name, 1 means that it has RoPE
    return layer if has_rope else evolve(layer, rope=None)
