"""The NPU backend's hooks: which kernel serves each op."""

from torch import Tensor

from xllm.backend import (
    Activation,
    Attention,
    AttentionSpec,
    GatedActivation,
    Graphs,
    GroupedMatmul,
    GroupedSpec,
    Norm,
    NormSpec,
    Rope,
    RopeSpec,
    Stream,
    Target,
    hookimpl,
)
from xllm.backend.accelerator import DeviceHooks, Sender
from xllm_npu import ops
from xllm_npu.attention import PagedAttention, supports
from xllm_npu.graphs import AclGraphs

_MAX_ROPE_HEAD_SIZE = 895
_MAX_EXPERTS = 1024


class NpuHooks(DeviceHooks):
    """The fused kernels of torch_npu, and ACL graphs for steps that only decode."""

    @hookimpl
    def xllm_graphs(self, stream: Stream) -> Graphs:
        return AclGraphs(self.api, stream)

    @hookimpl
    def xllm_attention(
        self, target: Target, stream: Stream, spec: AttentionSpec
    ) -> Attention | None:
        if not supports(spec):
            return None
        return PagedAttention(target, spec, Sender(stream, target.device))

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
        self, target: Target, spec: GroupedSpec, weight: Tensor
    ) -> GroupedMatmul | None:
        if spec.experts > _MAX_EXPERTS:
            return None
        return ops.Experts(weight.to(target.device, copy=True), spec.activation)
