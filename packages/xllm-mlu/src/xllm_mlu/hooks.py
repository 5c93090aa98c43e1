"""The MLU backend's hooks: which kernel serves each op."""

from functools import partial

import torch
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
from xllm.backend.accelerator import DeviceHooks, PooledGraphs, Sender, decode_bucket, sample
from xllm_mlu import ops
from xllm_mlu.attention import PagedAttention
from xllm_mlu.latent import LatentAttention
from xllm_mlu.quantized import QuantizedProjection
from xllm_mlu.router import TopKRouter
from xllm_mlu.sampler import nucleus

_MAX_ROPE_HEAD_SIZE = 256


class MluHooks(DeviceHooks):
    """The fused kernels of torch_mlu_ops, and graphs for steps that only decode."""

    @hookimpl
    def xllm_stream(self, target: Target) -> Stream:  # type: ignore[override]
        """The first hook that knows the dtype. Only the driver knows which cards have bfloat16."""
        if target.dtype == torch.bfloat16 and not self.api.is_bf16_supported():
            raise BackendError("this MLU has no bfloat16; use --dtype float16")
        return self.stream

    @hookimpl
    def xllm_graphs(self) -> Graphs:
        # Its default mode, "relaxed", would let an unsafe call spoil a capture silently.
        return PooledGraphs(
            self.api, self.api.MLUGraph, decode_bucket, capture_error_mode="thread_local"
        )

    @hookimpl
    def xllm_attention(
        self, target: Target, stream: Stream, spec: AttentionSpec
    ) -> Attention | None:
        kind = LatentAttention if spec.latent_size else PagedAttention
        if not kind.supports(spec):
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
        if not QuantizedProjection.supports(target, weight):
            return None
        return QuantizedProjection(target, weight, bias)

    @hookimpl
    def xllm_embedding(self, target: Target, weight: Tensor | Quantized) -> Embedding | None:
        is_packed = isinstance(weight, Quantized) and weight.bits == 4  # no row can be looked up
        return None if is_packed else self.projection(target, weight, None)

    @hookimpl
    def xllm_router(self, target: Target, spec: RouterSpec, bias: Tensor) -> Router | None:
        if not TopKRouter.supports(spec, bias):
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
        if isinstance(weight, Quantized):  # its kernel for those quantizes the activations too
            return None
        return ops.Experts(weight.to(target.device, copy=True).contiguous(), spec.activation)
