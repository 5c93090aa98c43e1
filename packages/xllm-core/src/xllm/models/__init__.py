"""From a checkpoint to a model. Architectures are written once, over the backend's ops.

These names are what a package that adds a model imports.
"""

from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.registry import Architecture, hookimpl
from xllm.models.spec import CacheSpec, Design, LayerSpec, RotarySpec, SharedCache, usual_layer

__all__ = [
    "Architecture",
    "Builder",
    "CacheSpec",
    "Design",
    "LayerSpec",
    "RotarySpec",
    "SharedCache",
    "hookimpl",
    "llama",
    "usual_layer",
]
