"""The CPU backend of xllm. This module only detects; `hooks` has the rest."""

import platform

from attrs import frozen

from xllm.backend import BLOCK_FORMATS, Capabilities, Detection, hookimpl, host_threads
from xllm_cpu.machine import CONVERTS_FLOAT16, CPU_NAME, WIDTH

API_VERSION = 1

_ATTENTION_FEATURES = (
    "sliding_window",
    "chunked_attention",
    "attention_sinks",
    "bidirectional_attention",
    "soft_cap",
    "latent_attention",
    "sparse_attention",
    "cache_groups",
    "int8_cache",
)
# The scales of GGUF's blocks are float16.
_QUANTIZED = ("int4", "int8", "mxfp4", *(BLOCK_FORMATS if CONVERTS_FLOAT16 else ()))

_MOST_THREADS = 1024


@frozen(kw_only=True)
class CpuOptions:
    """The plugin's part of the `plugin_options` setting."""

    threads: int | None = None
    """For each rank. By default there is one for each physical core that it may use."""

    def __attrs_post_init__(self) -> None:
        is_count = type(self.threads) is int and 1 <= self.threads <= _MOST_THREADS
        if self.threads is not None and not is_count:
            raise ValueError(f"threads must be from 1 to {_MOST_THREADS}, not {self.threads!r}")


@hookimpl
def xllm_detect() -> Detection:
    if platform.system() == "Windows":
        return Detection(priority=10, reason="its threads and memory need a POSIX system; use WSL")

    capabilities = Capabilities(
        dtypes=("float32", "bfloat16", "float16") if CONVERTS_FLOAT16 else ("float32", "bfloat16"),
        activation_dtype="float32",
        page_sizes=tuple(size for size in (16, 32, 64, 128, 256) if size >= WIDTH),
        tokens_per_batch=512,
        features=frozenset({*_ATTENTION_FEATURES, *_QUANTIZED, "expert_parallel"}),
        proposers=("quantized", "lookup"),
        narrow_products=True,
        batch_invariant=True,
    )
    return Detection(
        priority=10, devices=(CPU_NAME,), capabilities=capabilities, options=CpuOptions
    )


@hookimpl
def xllm_prepare(options: CpuOptions, dtype: str) -> None:
    from xllm_cpu.precompilers import start_precompilers

    start_precompilers(dtype, spare_cores=(options.threads or host_threads()) - 1)


@hookimpl
def xllm_activate(options: CpuOptions) -> object:
    from xllm_cpu.hooks import CpuHooks
    from xllm_cpu.launcher import Launcher
    from xllm_cpu.pool import shared_pool

    return CpuHooks(Launcher(options.threads or host_threads(), shared_pool))
