"""The reference backend: every op in plain torch.

It defines what is right, and serves whatever other plugins decline.
"""

from xllm.backend.device import Capabilities, Detection
from xllm.backend.hookspecs import hookimpl
from xllm.backend.quantized import BLOCK_FORMATS

API_VERSION = 1


@hookimpl
def xllm_detect() -> Detection:
    of_attention = {"sliding_window", "soft_cap", "latent_attention", "cache_groups"}
    of_attention |= {
        "chunked_attention",
        "attention_sinks",
        "bidirectional_attention",
        "sparse_attention",
        "int8_cache",
    }
    features = frozenset(
        {*of_attention, "int4", "int8", "fp8", "mxfp4", *BLOCK_FORMATS, "expert_parallel"}
    )
    capabilities = Capabilities(auto_dtype="float32", features=features)
    return Detection(priority=0, devices=("host",), capabilities=capabilities)


@hookimpl
def xllm_activate() -> object:
    from xllm.backend.reference.hooks import ReferenceHooks

    return ReferenceHooks()
