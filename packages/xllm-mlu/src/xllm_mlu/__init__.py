"""The Cambricon MLU backend of xllm. This module only detects; `hooks` has the rest."""

from xllm.backend import Capabilities, Detection, Runtime, hookimpl, system_files

API_VERSION = 1

CAPABILITIES = Capabilities(
    torch_device="mlu",
    dtypes=("float16", "bfloat16", "float32"),
    page_sizes=(16,),  # the only size that its prefill kernel takes
    tokens_per_batch=8192,
    collective="cncl",
    features=frozenset(
        {"sliding_window", "cache_groups", "latent_attention", "int4", "int8", "expert_parallel"}
    ),
    asynchronous=True,
)
_RUNTIME = Runtime(
    hardware="Cambricon MLU",
    distributions=("torch-mlu", "torch-mlu-ops"),
    fix=(
        "set NEUWARE_HOME, and in the Cambricon SDK's folder of wheels run: "
        "pip install torch_mlu*+torch{torch}*.whl"
    ),
    visibility=("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
)


@hookimpl
def xllm_detect() -> Detection:
    mlus = system_files("dev/cambricon_dev[0-9]*")
    return _RUNTIME.detect(len(mlus), priority=70, capabilities=CAPABILITIES)


@hookimpl
def xllm_activate(index: int) -> object:
    torch_mlu = _RUNTIME.load("torch_mlu")
    _RUNTIME.load("torch_mlu_ops")
    from xllm_mlu.hooks import MluHooks

    return MluHooks(torch_mlu.mlu, index)
