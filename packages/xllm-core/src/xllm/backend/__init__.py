"""The plugin API, which imports torch only when an op's name is taken from it.

A plugin may also import `xllm.backend.accelerator`, and the files of `xllm.backend.ops`.
"""

from typing import TYPE_CHECKING, Any

from xllm.backend.arithmetic import ceil_div, power_above
from xllm.backend.attention import (
    Attention,
    AttentionSpec,
    BatchLayout,
    IndexerSpec,
    SparseAttention,
)
from xllm.backend.candidates import Candidates
from xllm.backend.collectives import Collectives
from xllm.backend.device import API_VERSION, Capabilities, Detection, Extension, MemoryInfo, Target
from xllm.backend.disk_cache import DiskCache
from xllm.backend.graphs import (
    Bucket,
    CaptureError,
    Graphs,
    StepFunction,
    StepInputs,
    StepLimits,
    StepOutputs,
    StepShape,
)
from xllm.backend.hookspecs import hookimpl
from xllm.backend.host import host_memory, host_threads
from xllm.backend.op import OpSpec
from xllm.backend.quantized import (
    BLOCK_FORMATS,
    E2M1_VALUES,
    BlockCode,
    BlockFormat,
    Code,
    Quantized,
)
from xllm.backend.runtime import Runtime, system_files
from xllm.backend.sampling import SampleBatch, Sampled, Sampler
from xllm.backend.streams import HostStream, Stream, SyncStatus
from xllm.errors import BackendError
from xllm.processes import start_module

if TYPE_CHECKING:
    from xllm.backend.ops.activation import Activation, GatedActivation
    from xllm.backend.ops.grouped_matmul import GroupedMatmul, GroupedSpec
    from xllm.backend.ops.linear import Embedding, Linear, LinearSpec
    from xllm.backend.ops.norm import Norm, NormSpec
    from xllm.backend.ops.rope import Rope, RopeSpec
    from xllm.backend.ops.rotary_attention import RotaryAttend
    from xllm.backend.ops.router import Router, RouterSpec

__all__ = [
    "API_VERSION",
    "BLOCK_FORMATS",
    "E2M1_VALUES",
    "Activation",
    "Attention",
    "AttentionSpec",
    "BackendError",
    "BatchLayout",
    "BlockCode",
    "BlockFormat",
    "Bucket",
    "Candidates",
    "Capabilities",
    "CaptureError",
    "Code",
    "Collectives",
    "Detection",
    "DiskCache",
    "Embedding",
    "Extension",
    "GatedActivation",
    "Graphs",
    "GroupedMatmul",
    "GroupedSpec",
    "HostStream",
    "IndexerSpec",
    "Linear",
    "LinearSpec",
    "MemoryInfo",
    "Norm",
    "NormSpec",
    "OpSpec",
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
    "SparseAttention",
    "StepFunction",
    "StepInputs",
    "StepLimits",
    "StepOutputs",
    "StepShape",
    "Stream",
    "SyncStatus",
    "Target",
    "ceil_div",
    "hookimpl",
    "host_memory",
    "host_threads",
    "power_above",
    "start_module",
    "system_files",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'xllm.backend' has no attribute {name!r}")
    from xllm.backend import ops

    return next(getattr(module, name) for module in ops.modules() if hasattr(module, name))
