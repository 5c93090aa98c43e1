"""The TPU backend's hooks. Dense ops stay plain torch, which XLA fuses within a step."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
from torch import Tensor

from xllm.backend import (
    Activation,
    Attention,
    AttentionSpec,
    BackendError,
    Embedding,
    GatedActivation,
    Graphs,
    GroupedMatmul,
    GroupedSpec,
    MemoryInfo,
    Norm,
    NormSpec,
    OpSpec,
    Quantized,
    Rope,
    Sampler,
    Stream,
    Target,
    hookimpl,
)
from xllm.backend.accelerator import DenseHooks, Projection, RmsNorm, Rotary
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm_tpu.attention import PagedAttention
from xllm_tpu.bridge import JaxStream
from xllm_tpu.experts import Experts, Gated
from xllm_tpu.graphs import JitGraphs
from xllm_tpu.mesh import mesh_of, shard_weights
from xllm_tpu.packed_attention import PackedAttention, supports
from xllm_tpu.sampler import sample

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_counters = Counter(compilations=0)


def _count_compilation(event: str, duration_secs: float, **details: object) -> None:
    if event == _COMPILE_EVENT:
        _counters["compilations"] += 1


jax.monitoring.register_event_duration_secs_listener(_count_compilation)


class TpuHooks(DenseHooks):
    """Pallas kernels for attention and experts, on one chip or a mesh of them."""

    def __init__(self, devices: list[Any], index: int) -> None:
        self._devices = devices
        self._index = index
        self._stream = JaxStream(devices[index])

    @hookimpl
    def xllm_stream(self) -> Stream:
        return self._stream

    @hookimpl
    def xllm_memory_info(self) -> MemoryInfo:
        """The sum over the local devices. If one of them does not tell, the sum is unknown."""
        try:
            stats: list[Any] = [device.memory_stats() or {} for device in self._devices]
        except Exception:
            return MemoryInfo()

        limits = [each.get("bytes_limit") for each in stats]
        used = [each.get("bytes_in_use") for each in stats]
        if not all(limits):
            return MemoryInfo()
        free = None if None in used else max(sum(limits) - sum(used), 0)
        return MemoryInfo(free=free, total=sum(limits), devices=len(stats))

    @hookimpl
    def xllm_runtime(self) -> Mapping[str, str]:
        device = self._devices[self._index]
        return {
            "device": device.device_kind,
            "jax": jax.__version__,
            "compiler": device.client.platform_version,
        }

    @hookimpl
    def xllm_counters(self) -> Mapping[str, int]:
        return _counters

    @hookimpl
    def xllm_graphs(self) -> Graphs:
        return JitGraphs()

    @hookimpl
    def xllm_attention(self, target: Target, spec: AttentionSpec) -> Attention:
        return PagedAttention(spec, target.dtype, self._mesh(target))

    def projection(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Embedding:
        return shard_weights(Projection(target, weight, bias), self._mesh(target))

    @hookimpl
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return RmsNorm(target, weight, spec.eps)

    @hookimpl
    def xllm_rope(self, target: Target, table: Tensor) -> Rope:
        return Rotary(target, table)

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return Gated(activation)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized
    ) -> GroupedMatmul:
        if target.expert_groups > spec.experts:
            raise BackendError(
                f"ep_size is {target.expert_groups}, but the model has only {spec.experts} experts"
            )
        return Experts(target, spec, weight, self._mesh(target))

    @hookimpl
    def xllm_sampler(self) -> Sampler:
        return sample

    @hookimpl
    def xllm_op(self, target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
        if isinstance(spec, PackedAttentionSpec) and supports(spec, weights.get("bias")):
            return PackedAttention(spec, self._mesh(target))
        return None

    def _mesh(self, target: Target) -> Any:
        devices = self._devices[self._index : self._index + target.devices]
        if len(devices) < target.devices:
            raise BackendError(
                f"tp_size is {target.devices}, "
                f"but there are {len(devices)} devices from {self._index} on"
            )
        return mesh_of(devices, target.expert_groups)
