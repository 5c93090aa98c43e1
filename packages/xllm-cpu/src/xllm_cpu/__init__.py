"""The CPU backend of xllm. This module only detects; `hooks` has the rest."""

import platform

from xllm.backend import Capabilities, Detection, hookimpl
from xllm_cpu.machine import CONVERTS_FLOAT16, CPU_NAME, WIDTH

API_VERSION = 1


@hookimpl
def xllm_detect() -> Detection:
    if platform.system() == "Windows":
        return Detection(priority=10, reason="its threads and memory need a POSIX system; use WSL")

    capabilities = Capabilities(
        dtypes=("float32", "bfloat16", "float16") if CONVERTS_FLOAT16 else ("float32", "bfloat16"),
        activation_dtype="float32",
        page_sizes=tuple(size for size in (16, 32, 64, 128, 256) if size >= WIDTH),
        tokens_per_batch=512,
        features=frozenset({"sliding_window", "soft_cap", "int4", "int8", "expert_parallel"}),
        narrow_products=True,
        batch_invariant=True,
    )
    return Detection(priority=10, devices=(CPU_NAME,), capabilities=capabilities)


@hookimpl
def xllm_activate() -> object:
    from xllm_cpu.hooks import CpuHooks

    return CpuHooks()
