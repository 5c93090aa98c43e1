"""An LLM inference engine in which every accelerator is a plugin."""

from typing import TYPE_CHECKING, Any

from xllm.config import EngineConfig
from xllm.errors import RequestError, XllmError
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
from xllm.params import LoRARequest, SamplingParams

if TYPE_CHECKING:
    from xllm.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "Delta",
    "EngineConfig",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "ToolCall",
    "Transcript",
    "Usage",
    "XllmError",
]


def __getattr__(name: str) -> Any:
    if (
        name == "LLM"
    ):  # imported on demand, so that `xllm.backend` and the command line start without torch
        from xllm.llm import LLM

        return LLM
    raise AttributeError(f"module 'xllm' has no attribute {name!r}")
