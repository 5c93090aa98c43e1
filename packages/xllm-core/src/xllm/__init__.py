"""An LLM inference engine in which every accelerator is a plugin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xllm.config import EngineConfig
from xllm.errors import (
    BackendError,
    CheckpointError,
    ConfigError,
    DeviceError,
    GenerationError,
    RankError,
    RequestError,
    TooLittleMemoryError,
    XllmError,
)
from xllm.outputs import (
    CompletionOutput,
    Delta,
    Logprob,
    RequestOutput,
    Segment,
    ToolCall,
    Transcript,
    Usage,
)
from xllm.params import BeamSearchParams, LoRARequest, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from xllm.async_llm import AsyncLLM
    from xllm.llm import LLM

__all__ = [
    "LLM",
    "AsyncLLM",
    "BackendError",
    "BeamSearchParams",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Delta",
    "DeviceError",
    "EngineConfig",
    "GenerationError",
    "LoRARequest",
    "Logprob",
    "RankError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "StructuredOutputsParams",
    "TooLittleMemoryError",
    "ToolCall",
    "Transcript",
    "Usage",
    "XllmError",
]

_NEED_TORCH = {"LLM": "xllm.llm", "AsyncLLM": "xllm.async_llm"}
"""Imported on demand, so that `xllm.backend` and the command line start quickly."""


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'xllm' has no attribute {name!r}")
    return getattr(import_module(_NEED_TORCH[name]), name)
