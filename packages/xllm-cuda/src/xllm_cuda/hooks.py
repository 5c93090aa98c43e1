"""The CUDA backend's hooks: which kernel serves each op."""

from typing import Any

from torch import Tensor

from xllm.backend import (
    Activation,
    Attention,
    AttentionSpec,
    Embedding,
    GatedActivation,
    Graphs,
    GroupedMatmul,
    GroupedSpec,
    Norm,
    NormSpec,
    Quantized,
    Rope,
    RotaryAttend,
    Sampler,
    Stream,
    Target,
    hookimpl,
)
from xllm.backend.accelerator import DeviceHooks, PooledGraphs, Projection, Sender, keep_matrix
from xllm_cuda.attention import PagedAttention, bucket_of, supports
from xllm_cuda.kernels.activation import Gated
from xllm_cuda.kernels.grouped import Experts
from xllm_cuda.kernels.norm import RmsNorm
from xllm_cuda.kernels.quantized import QuantizedProjection
from xllm_cuda.kernels.rope import Rotary, Rotation
from xllm_cuda.kernels.sampler import RowSampler


class CudaHooks(DeviceHooks):
    """Triton kernels, cuBLAS for dense products, and CUDA graphs."""

    @hookimpl
    def xllm_graphs(self) -> Graphs:
        # Other threads may ask the driver for memory figures during a capture.
        return PooledGraphs(
            self.api, self.api.CUDAGraph, bucket_of, capture_error_mode="thread_local"
        )

    @hookimpl
    def xllm_attention(
        self, target: Target, stream: Stream, spec: AttentionSpec
    ) -> Attention | None:
        if not supports(spec):
            return None
        processors = self.api.get_device_properties(target.index).multi_processor_count
        return PagedAttention(target, spec, Sender(stream, target.device), processors)

    def projection(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Embedding:
        if isinstance(weight, Quantized):
            return QuantizedProjection(target, weight, bias)
        return Projection(target, weight, bias)

    @hookimpl
    def xllm_rope(self, target: Target, table: Tensor) -> Rope:
        return Rotary(table.to(target.device))

    @hookimpl
    def xllm_rotary_attention(self, attention: Attention, rope: Rope) -> RotaryAttend | None:
        if not (isinstance(attention, PagedAttention) and isinstance(rope, Rotary)):
            return None

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cache: Any, plan: Any
        ) -> tuple[Tensor, Any]:
            return attention.attend(layer, q, k, v, cache, plan, Rotation(rope.table, positions))

        return attend

    @hookimpl
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return RmsNorm(weight.to(target.device, copy=True), spec.eps)

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return Gated(activation)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized
    ) -> GroupedMatmul:
        return Experts(keep_matrix(weight, target), spec.activation)

    @hookimpl
    def xllm_sampler(self, target: Target, stream: Stream) -> Sampler:
        return RowSampler(Sender(stream, target.device))
