"""The reference's answer to each hook."""

from typing import Any

from xllm.backend.device import MemoryInfo, Target
from xllm.backend.hookspecs import hookimpl
from xllm.backend.host import host_memory
from xllm.backend.op import OpSpec
from xllm.backend.streams import HostStream, Stream


class ReferenceHooks:
    """Never declines."""

    @hookimpl
    def xllm_stream(self) -> Stream:
        return HostStream()

    @hookimpl
    def xllm_memory_info(self, target: Target) -> MemoryInfo:
        return host_memory() if target.device.type == "cpu" else MemoryInfo()

    @hookimpl
    def xllm_op(self, target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
        return spec.reference(target, **weights)
