"""The plugin API: with `xllm.backend.accelerator`, all that a backend may import. It does not import torch."""

from xllm.backend.arithmetic import ceil_div
from xllm.backend.attention import Attention, AttentionSpec, BatchLayout, RotaryAttend
from xllm.backend.collectives import Collectives
from xllm.backend.device import API_VERSION, Capabilities, Detection, MemoryInfo, Target
from xllm.backend.graphs import (
    Bucket,
    CaptureError,
    Graphs,
    ImageRows,
    StepFunction,
    StepInputs,
    StepOutputs,
)
from xllm.backend.hookspecs import hookimpl
from xllm.backend.host import host_memory, host_threads
from xllm.backend.ops import (
    Activation,
    Embedding,
    GatedActivation,
    GroupedMatmul,
    GroupedSpec,
    Linear,
    LinearSpec,
    Norm,
    NormSpec,
    Rope,
    RopeSpec,
    Router,
    RouterSpec,
)
from xllm.backend.quantized import Code, Quantized
from xllm.backend.runtime import Runtime, system_files
from xllm.backend.sampling import SampleBatch, Sampled, Sampler
from xllm.backend.streams import HostStream, Stream, SyncStatus
from xllm.errors import BackendError

__all__ = [
    "API_VERSION",
    "Activation",
    "Attention",
    "AttentionSpec",
    "BackendError",
    "BatchLayout",
    "Bucket",
    "Capabilities",
    "CaptureError",
    "Code",
    "Collectives",
    "Detection",
    "Embedding",
    "GatedActivation",
    "Graphs",
    "GroupedMatmul",
    "GroupedSpec",
    "HostStream",
    "ImageRows",
    "Linear",
    "LinearSpec",
    "MemoryInfo",
    "Norm",
    "NormSpec",
    "Quantized",
    "Rope",
    "RopeSpec",
    "RotaryAttend",
    "Router",
    "RouterSpec",
    "Runtime",
    "SampleBatch",
    "Sampled",
    "Sampler",
    "StepFunction",
    "StepInputs",
    "StepOutputs",
    "Stream",
    "SyncStatus",
    "Target",
    "ceil_div",
    "hookimpl",
    "host_memory",
    "host_threads",
    "system_files",
]
