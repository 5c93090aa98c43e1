"""The NPU's answer to each hook."""

from typing import Any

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
from xllm.backend.accelerator import DeviceHooks, PooledGraphs, Sender, decode_bucket
from xllm_npu import ops
from xllm_npu.attention import PagedAttention, Plan, supports


class AclGraphs(PooledGraphs):
    """Attention takes its lengths from the host, so a graph freezes them and every replay must set them anew."""

    def __init__(self, api: Any, stream: Stream) -> None:
        super().__init__(
            api,
            api.NPUGraph,
            decode_bucket,
            auto_dispatch_capture=True,
            capture_error_mode="thread_local",
        )
        self._stream, self._last_replay = stream, stream.record()

    def launch(self, graph: Any, plan: Plan) -> None:
        self._stream.wait(self._last_replay)  # a graph that is running may not be updated
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": plan.context_lengths}])
        graph.replay()
        self._last_replay = self._stream.record()


class NpuHooks(DeviceHooks):
    @hookimpl
    def xllm_graphs(self) -> Graphs:
        return AclGraphs(self.api, self.stream)

    @hookimpl
    def xllm_attention(self, target: Target, spec: AttentionSpec) -> Attention | None:
        return (
            PagedAttention(target, spec, Sender(self.stream, target.device))
            if supports(spec)
            else None
        )

    @hookimpl
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return ops.RmsNorm(weight.to(target.device, copy=True), spec.eps)

    @hookimpl
    def xllm_rope(self, target: Target, spec: RopeSpec, table: Tensor) -> Rope | None:
        return ops.Rotary(table.to(target.device, target.dtype)) if spec.head_size < 896 else None

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return ops.gated(activation)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor
    ) -> GroupedMatmul | None:
        return (
            ops.Experts(weight.to(target.device, copy=True), spec.activation)
            if spec.experts <= 1024
            else None
        )
