"""The NPU backend's hooks: which kernel serves each op."""

from functools import partial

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
    RopeSpec,
    Router,
    RouterSpec,
    Sampler,
    Stream,
    Target,
    hookimpl,
)
from xllm.backend.accelerator import DeviceHooks, Sender, sample
from xllm_npu import ops
from xllm_npu.attention import LatentAttention, PagedAttention
from xllm_npu.graphs import AclGraphs
from xllm_npu.quantized import QuantizedExperts, QuantizedProjection
from xllm_npu.router import TopKRouter
from xllm_npu.sampler import nucleus

_MAX_ROPE_HEAD_SIZE = 895
_MAX_EXPERTS = 1024


class NpuHooks(DeviceHooks):
    """The fused kernels of torch_npu, and ACL graphs for steps that only decode."""

    @hookimpl
    def xllm_graphs(self, target: Target, stream: Stream) -> Graphs:
        return AclGraphs(self.api, stream, self.api.get_device_name(target.index))

    @hookimpl
    def xllm_attention(
        self, target: Target, stream: Stream, spec: AttentionSpec
    ) -> Attention | None:
        kind = LatentAttention if spec.latent_size else PagedAttention
        if not kind.supports(target, spec):
            return None
        return kind(target, spec, Sender(stream, target.device))

    @hookimpl
    def xllm_sampler(self, target: Target, stream: Stream) -> Sampler:
        return partial(sample, nucleus=nucleus, send=Sender(stream, target.device))

    def projection(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Embedding | None:
        if isinstance(weight, Tensor):
            return super().projection(target, weight, bias)
        if not QuantizedProjection.supports(weight):
            return None
        return QuantizedProjection(target, weight, bias)

    @hookimpl
    def xllm_embedding(self, target: Target, weight: Tensor | Quantized) -> Embedding | None:
        is_packed = isinstance(weight, Quantized) and weight.bits == 4  # no row can be looked up
        return None if is_packed else self.projection(target, weight, None)

    @hookimpl
    def xllm_router(self, target: Target, spec: RouterSpec, bias: Tensor) -> Router | None:
        if not TopKRouter.supports(spec):
            return None
        return TopKRouter(spec, bias.to(target.device, copy=True))

    @hookimpl
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return ops.RmsNorm(weight.to(target.device, copy=True), spec.eps)

    @hookimpl
    def xllm_rope(self, target: Target, spec: RopeSpec, table: Tensor) -> Rope | None:
        if spec.head_size > _MAX_ROPE_HEAD_SIZE:
            return None
        return ops.Rotary(table.to(target.device, target.dtype))

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return ops.gated(activation)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized
    ) -> GroupedMatmul | None:
        if spec.experts > _MAX_EXPERTS:
            return None
        if isinstance(weight, Quantized):
            fits = QuantizedExperts.supports(weight)
            return QuantizedExperts(target, weight, spec.activation) if fits else None
        return ops.Experts(weight.to(target.device, copy=True), spec.activation)
