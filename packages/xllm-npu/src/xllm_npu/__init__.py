"""The Ascend NPU backend of xllm. This module only detects; `hooks` has the rest."""

from xllm.backend import Capabilities, Detection, Runtime, hookimpl, system_files

API_VERSION = 1

CAPABILITIES = Capabilities(
    torch_device="npu",
    dtypes=("bfloat16", "float16"),  # its attention has no float32
    page_sizes=(128,),
    tokens_per_batch=8192,
    collective="hccl",
    features=frozenset(
        {
            *("sliding_window", "cache_groups", "latent_attention", "attention_sinks"),
            *("int4", "int8", "expert_parallel"),
        }
    ),
)
_RUNTIME = Runtime(
    hardware="Ascend NPU",
    distributions=("torch-npu",),
    fix="install CANN, source its set_env.sh, and run: pip install 'torch-npu=={torch}.*'",
    visibility=("ASCEND_RT_VISIBLE_DEVICES",),
)


@hookimpl
def xllm_detect() -> Detection:
    npus = system_files("dev/davinci[0-9]*")
    return _RUNTIME.detect(len(npus), priority=80, capabilities=CAPABILITIES)


@hookimpl
def xllm_activate(index: int) -> object:
    torch_npu = _RUNTIME.load("torch_npu")
    from xllm_npu.hooks import NpuHooks

    return NpuHooks(torch_npu.npu, index)
