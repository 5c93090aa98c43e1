"""The reference's answer to each hook."""

from torch import Tensor

from xllm.backend.attention import Attention, AttentionSpec, RotaryAttend
from xllm.backend.collectives import Collectives
from xllm.backend.device import MemoryInfo, Target
from xllm.backend.hookspecs import hookimpl
from xllm.backend.host import host_memory
from xllm.backend.ops import (
    Activation,
    Embedding,
    GatedActivation,
    GroupedMatmul,
    GroupedSpec,
    Linear,
    Norm,
    NormSpec,
    Rope,
    Router,
    RouterSpec,
)
from xllm.backend.quantized import Quantized
from xllm.backend.reference import ops
from xllm.backend.reference.attention import PagedAttention
from xllm.backend.reference.collectives import GroupCollectives
from xllm.backend.reference.routing import Routes
from xllm.backend.reference.sampler import sample
from xllm.backend.sampling import Sampler
from xllm.backend.streams import HostStream, Stream

fallback = hookimpl(trylast=True)


class ReferenceHooks:
    @fallback
    def xllm_stream(self) -> Stream:
        return HostStream()

    @fallback
    def xllm_memory_info(self, target: Target) -> MemoryInfo:
        return host_memory() if target.device.type == "cpu" else MemoryInfo()

    @fallback
    def xllm_attention(self, target: Target, spec: AttentionSpec) -> Attention:
        return PagedAttention(target, spec)

    @fallback
    def xllm_embedding(self, target: Target, weight: Tensor | Quantized) -> Embedding:
        return ops.Projection(target, weight, None)

    @fallback
    def xllm_linear(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Linear:
        return ops.Projection(target, weight, bias)

    @fallback
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized
    ) -> GroupedMatmul:
        return ops.Experts(target, weight, spec.activation)

    @fallback
    def xllm_router(self, target: Target, spec: RouterSpec, bias: Tensor) -> Router:
        return Routes(target, spec, bias)

    @fallback
    def xllm_head_linear(self, target: Target, weight: Tensor) -> Linear:
        return ops.HeadProjection(target, weight)

    @fallback
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return ops.RmsNorm(target, weight, spec.eps)

    @fallback
    def xllm_rope(self, target: Target, table: Tensor) -> Rope:
        return ops.Rotary(target, table)

    @fallback
    def xllm_rotary_attention(self, attention: Attention, rope: Rope) -> RotaryAttend:
        return ops.RotateThenAttend(attention, rope)

    @fallback
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return ops.Gated(activation)

    @fallback
    def xllm_sampler(self) -> Sampler:
        return sample

    @fallback
    def xllm_collectives(self, group: object) -> Collectives:
        return GroupCollectives(group)
