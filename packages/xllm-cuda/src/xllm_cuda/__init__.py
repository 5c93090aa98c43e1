"""The NVIDIA GPU backend of xllm. This module only detects; `hooks` has the rest."""

from importlib.util import find_spec
from pathlib import Path

from attrs import evolve, field, frozen, validators

from xllm.backend import BackendError, Capabilities, Detection, Runtime, hookimpl, system_files

API_VERSION = 1

CAPABILITIES = Capabilities(
    torch_device="cuda",
    dtypes=("bfloat16", "float16", "float32"),
    tokens_per_batch=8192,
    collective="nccl",
    features=frozenset(
        {
            *("sliding_window", "chunked_attention", "attention_sinks", "soft_cap"),
            *("latent_attention", "cache_groups", "qk_norm", "expert_parallel"),
            *("bidirectional_attention", "sparse_attention"),
            *("int4", "int8", "fp8", "mxfp4"),
        }
    ),
    asynchronous=True,
    invariant_mode=True,
)
_RUNTIME = Runtime(
    hardware="NVIDIA GPU",
    distributions=("triton",),
    fix=(
        "pip uninstall -y torch && pip install 'torch==={torch}', "
        "which is the CUDA build and brings triton"
    ),
    visibility=("CUDA_VISIBLE_DEVICES",),
)


@frozen(kw_only=True)
class Options:
    """What `plugin_options` may say for this backend."""

    fp8_activations: bool = field(default=False, validator=validators.instance_of(bool))
    """Whether activations are rounded to FP8 beside FP8 weights (W8A8), for twice the rate."""


def _torch_has_cuda() -> bool:
    """Found without importing torch."""
    spec = find_spec("torch")
    if not (spec and spec.origin):
        return False
    return (Path(spec.origin).parent / "lib" / "libtorch_cuda.so").exists()


@hookimpl
def xllm_detect() -> Detection:
    gpus = system_files("dev/nvidia[0-9]*") or system_files("usr/lib/wsl/lib/libcuda.so.1")
    problem = None if _torch_has_cuda() else "this torch was built without CUDA"
    found = _RUNTIME.detect(len(gpus), priority=100, capabilities=CAPABILITIES, problem=problem)
    return evolve(found, options=Options)


@hookimpl
def xllm_activate(index: int, options: Options) -> object:
    import torch

    _RUNTIME.load("triton")
    from xllm_cuda.hooks import CudaHooks

    hooks = CudaHooks(torch.cuda, index, options)
    if hooks.gpu.architecture < 80:
        raise BackendError(
            "its kernels need compute capability 8.0 (Ampere) or later; use --device cpu"
        )
    return hooks
