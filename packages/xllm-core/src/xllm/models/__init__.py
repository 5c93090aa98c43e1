"""From a checkpoint to a model. Architectures are written once, over the backend's ops.

These names are what a package that adds a model imports.
"""

from xllm.models.architecture import Architecture, hookimpl
from xllm.models.builder import Builder
from xllm.models.design import Design
from xllm.models.families.llama import llama

__all__ = ["Architecture", "Builder", "Design", "hookimpl", "llama"]
