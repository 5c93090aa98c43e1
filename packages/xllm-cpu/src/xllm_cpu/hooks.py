"""The CPU's answer to each hook."""

from functools import cache, partial
from typing import Any, TypeGuard

from torch import Tensor

from xllm.backend import (
    BLOCK_FORMATS,
    Activation,
    Attention,
    AttentionSpec,
    Collectives,
    Embedding,
    GatedActivation,
    Graphs,
    GroupedMatmul,
    GroupedSpec,
    HostStream,
    Linear,
    LinearSpec,
    MemoryInfo,
    Norm,
    NormSpec,
    OpSpec,
    Quantized,
    Rope,
    Router,
    RouterSpec,
    Sampler,
    Stream,
    Target,
    hookimpl,
    host_memory,
)
from xllm.backend.ops.clamp import ClampSpec
from xllm.backend.ops.clamped_swiglu import ClampedSwigluSpec
from xllm.backend.ops.expert_affine import ExpertAffineSpec
from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.layer_norm import LayerNormSpec
from xllm.backend.ops.lora import LoraSpec
from xllm.backend.ops.mrope import MropeSpec
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.backend.ops.plain_activation import PlainActivationSpec
from xllm.backend.ops.quantize import QuantizerSpec
from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.backend.ops.scale_columns import ScaleColumnsSpec
from xllm.backend.ops.scan import ScanSpec
from xllm.backend.ops.select_rows import SelectRowsSpec
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm.backend.ops.soft_cap import SoftCapSpec
from xllm_cpu.collectives import collectives_for
from xllm_cpu.graphs import TapeGraphs
from xllm_cpu.kernels.activation import Gated, activate
from xllm_cpu.kernels.attention import PagedAttention, PagedSparseAttention
from xllm_cpu.kernels.blocks import BlockProduct, unpacking_rooms
from xllm_cpu.kernels.clamp import clamp
from xllm_cpu.kernels.clamped_swiglu import clamped_swiglu
from xllm_cpu.kernels.expert_affine import expert_affine
from xllm_cpu.kernels.gate import gate
from xllm_cpu.kernels.layer_norm import LayerNorm
from xllm_cpu.kernels.linear import Experts, Projection
from xllm_cpu.kernels.lora import PackedLora
from xllm_cpu.kernels.mrope import MultimodalRotary
from xllm_cpu.kernels.norm import RmsNorm
from xllm_cpu.kernels.packed_attention import PackedAttention
from xllm_cpu.kernels.packed_attention.workspace import make_scratch
from xllm_cpu.kernels.packing import can_pack
from xllm_cpu.kernels.quantize import KernelQuantizer
from xllm_cpu.kernels.query_temperature import query_temperature
from xllm_cpu.kernels.rope import Rotary
from xllm_cpu.kernels.routing import TopKRouter
from xllm_cpu.kernels.sampler import RowSampler
from xllm_cpu.kernels.scale_columns import scale_columns
from xllm_cpu.kernels.scan import Scan, ScanScratch
from xllm_cpu.kernels.select_rows import select_rows
from xllm_cpu.kernels.short_conv import ShortConv
from xllm_cpu.kernels.soft_cap import soft_cap
from xllm_cpu.launcher import Launcher
from xllm_cpu.memory import WeightStore
from xllm_cpu.precompilers import resume_precompilers, stop_precompilers


def _is_precise(target: Target) -> bool:
    """Whether activations keep 16 bits beside quantized weights: float32 asks for accuracy."""
    return target.dtype.itemsize == 4


def _is_blocks(weight: Tensor | Quantized) -> TypeGuard[Quantized]:
    return isinstance(weight, Quantized) and weight.kind in BLOCK_FORMATS


class CpuHooks:
    """One engine's plugin object. All its ops share a thread pool and a store of weights."""

    def __init__(self, launch: Launcher) -> None:
        self._launch = launch
        self._store = WeightStore()
        self._unpacking_rooms = cache(partial(unpacking_rooms, launch.threads))
        self._scan_scratch = cache(partial(ScanScratch, launch.threads))
        self._packed_scratch = cache(partial(make_scratch, launch.threads))

    @hookimpl
    def xllm_shutdown(self) -> None:
        stop_precompilers()
        self._launch.close()

    @hookimpl
    def xllm_stream(self) -> Stream:
        return HostStream()

    @hookimpl
    def xllm_memory_info(self) -> MemoryInfo:
        return host_memory()

    @hookimpl
    def xllm_graphs(self) -> Graphs:
        resume_precompilers()  # this hook comes once the model is built
        return TapeGraphs(self._launch)

    @hookimpl
    def xllm_attention(self, target: Target, spec: AttentionSpec) -> Attention:
        kind = PagedSparseAttention if spec.indexer else PagedAttention
        return kind(self._launch, spec, target.dtype)

    @hookimpl
    def xllm_embedding(self, weight: Tensor | Quantized) -> Embedding | None:
        if _is_blocks(weight):
            return self._block_product(weight, precise=True)
        is_shuffled = isinstance(weight, Quantized) and weight.order is not None
        if is_shuffled or not can_pack(weight):
            return None
        return Projection(self._launch, self._store, weight, precise=True)  # it may give logits

    @hookimpl
    def xllm_linear(
        self, target: Target, spec: LinearSpec, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Linear | None:
        precise = _is_precise(target) or spec.gives_logits
        if _is_blocks(weight):
            return self._block_product(weight, precise=precise, bias=bias)
        if not can_pack(weight):
            return None
        return Projection(self._launch, self._store, weight, bias, precise)

    @hookimpl
    def xllm_head_linear(self, weight: Tensor) -> Linear:
        return Projection(self._launch, self._store, weight)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized
    ) -> GroupedMatmul | None:
        activation = Gated(self._launch, spec.activation) if spec.activation else None
        if _is_blocks(weight):
            return self._block_product(weight, precise=_is_precise(target), activation=activation)
        if not can_pack(weight):
            return None
        return Experts(self._launch, self._store, weight, activation, _is_precise(target))

    @hookimpl
    def xllm_router(self, spec: RouterSpec, bias: Tensor) -> Router:
        return TopKRouter(self._launch, spec, bias)

    @hookimpl
    def xllm_norm(self, spec: NormSpec, weight: Tensor) -> Norm:
        return RmsNorm(self._launch, weight, spec.eps)

    @hookimpl
    def xllm_rope(self, table: Tensor) -> Rope:
        return Rotary(self._launch, table)

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return Gated(self._launch, activation)

    @hookimpl
    def xllm_sampler(self, vocab_size: int) -> Sampler:
        return RowSampler(self._launch, vocab_size)

    @hookimpl
    def xllm_collectives(self, group: object) -> Collectives:
        self._launch.use_own_pool()  # a kernel that waits for other ranks would keep its turn
        return collectives_for(self._launch, group)

    @hookimpl
    def xllm_op(self, target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
        match spec:
            case GateSpec():
                return partial(gate, self._launch, spec.function)
            case ShortConvSpec():
                return ShortConv(self._launch, spec, **weights)
            case ScanSpec():
                scratch = self._scan_scratch(spec.key_size, spec.value_size)
                return Scan(self._launch, scratch, spec, **weights)
            case LoraSpec():
                return PackedLora(self._launch, spec, target.dtype)
            case MropeSpec():
                return MultimodalRotary(self._launch, spec.axes, weights["table"])
            case QuantizerSpec():
                return KernelQuantizer(self._launch, spec)
            case ScaleColumnsSpec():
                return partial(scale_columns, self._launch, weights["factors"])
            case SelectRowsSpec():
                return partial(select_rows, self._launch)
            case SoftCapSpec():
                return partial(soft_cap, self._launch, spec.cap)
        return self._encoder_op(target, spec, weights) or self._family_op(spec, weights)

    def _encoder_op(self, target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
        """The ops of text encoders, vision towers and speech encoders."""
        match spec:
            case PackedAttentionSpec():
                scratch = self._packed_scratch(spec.head_size, target.dtype)
                return PackedAttention(self._launch, scratch, spec, weights.get("bias"))
            case LayerNormSpec():
                return LayerNorm(self._launch, spec.eps, weights["weight"], weights.get("bias"))
            case PlainActivationSpec():
                return partial(activate, self._launch, spec.activation)
            case ClampSpec():
                return partial(clamp, self._launch, spec)
        return None

    def _block_product(self, weight: Quantized, **options: Any) -> BlockProduct:
        return BlockProduct(self._launch, self._store, self._unpacking_rooms(), weight, **options)

    def _family_op(self, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
        """The ops that only a family or two of models need."""
        match spec:
            case ClampedSwigluSpec():
                return partial(clamped_swiglu, self._launch, spec)
            case ExpertAffineSpec():
                factors = weights["factors"].clone()
                biases = weights["biases"].clone()
                return partial(expert_affine, self._launch, factors, biases)
            case QueryTemperatureSpec():
                return partial(query_temperature, self._launch, spec)
        return None
