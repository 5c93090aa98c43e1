"""The MLU's answer to each hook."""

import torch
from torch import Tensor

from xllm.backend import (
    Activation,
    Attention,
    AttentionSpec,
    BackendError,
    GatedActivation,
    Graphs,
    GroupedMatmul,
    GroupedSpec,
    Norm,
    NormSpec,
    Rope,
    RopeSpec,
    Target,
    hookimpl,
)
from xllm.backend.accelerator import DeviceHooks, PooledGraphs, Sender, decode_bucket
from xllm_mlu import ops
from xllm_mlu.attention import PagedAttention


class MluHooks(DeviceHooks):
    @hookimpl
    def xllm_graphs(self) -> Graphs:
        # Its default mode, "relaxed", would let an unsafe call spoil a capture silently.
        return PooledGraphs(
            self.api, self.api.MLUGraph, decode_bucket, capture_error_mode="thread_local"
        )

    @hookimpl
    def xllm_attention(self, target: Target, spec: AttentionSpec) -> Attention | None:
        if target.dtype == torch.bfloat16 and not self.api.is_bf16_supported():
            raise BackendError("this MLU has no bfloat16; use --dtype float16")
        if spec.head_size > 256 or spec.heads > 128 * spec.kv_heads:
            return None
        return PagedAttention(target, spec, Sender(self.stream, target.device))

    @hookimpl
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return ops.RmsNorm(weight.to(target.device, copy=True), spec.eps)

    @hookimpl
    def xllm_rope(self, target: Target, spec: RopeSpec, table: Tensor) -> Rope | None:
        return ops.Rotary(table.to(target.device, target.dtype)) if spec.head_size <= 256 else None

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return ops.gated(activation)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor
    ) -> GroupedMatmul:
        return ops.Experts(weight.to(target.device, copy=True).contiguous(), spec.activation)
