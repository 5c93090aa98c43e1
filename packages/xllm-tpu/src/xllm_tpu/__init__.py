"""The Google TPU backend of xllm: the same torch models, through torchax and JAX.

This module only detects; `hooks` has the rest.
"""

import os
from pathlib import Path

from xllm.backend import Capabilities, Detection, Runtime, hookimpl, system_files

API_VERSION = 1

CAPABILITIES = Capabilities(
    torch_device="jax",
    dtypes=("bfloat16", "float32"),
    page_sizes=(64, 16, 32, 128, 256),
    collective="jax",
    mesh=True,
    features=frozenset({"sliding_window", "soft_cap", "cache_groups", "int4", "int8"}),
    static_shapes=True,
)
_RUNTIME = Runtime(
    hardware="TPU",
    distributions=("jax", "torchax", "libtpu"),
    fix="pip install 'jax[tpu]>=0.10.2' torchax==0.0.14.dev20261204",
    visibility=("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"),
)
_PCI_VENDOR = "0x1ae0"
_PCI_DEVICES = ("0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v4, v5p, v5e, v6e, 7x


def _is_tpu(vendor_file: Path) -> bool:
    if vendor_file.read_text().strip() != _PCI_VENDOR:
        return False
    return vendor_file.with_name("device").read_text().strip() in _PCI_DEVICES


@hookimpl
def xllm_detect() -> Detection:
    chips = sum(map(_is_tpu, system_files("sys/bus/pci/devices/*/vendor")))
    return _RUNTIME.detect(chips, priority=90, capabilities=CAPABILITIES)


@hookimpl
def xllm_activate(index: int) -> object:
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")  # which torchax would turn on
    _RUNTIME.load("torchax")
    from xllm_tpu.hooks import TpuHooks

    jax = _RUNTIME.load("jax")
    return TpuHooks(jax.local_devices(backend="tpu"), index)
