"""The CUDA backend's hooks: which kernels may serve each op."""

from functools import cache, partial
from typing import Any

from torch import Tensor

from xllm.backend import (
    Activation,
    Attention,
    AttentionSpec,
    Candidates,
    Collectives,
    Embedding,
    GatedActivation,
    Graphs,
    GroupedSpec,
    Linear,
    Norm,
    NormSpec,
    OpSpec,
    Quantized,
    Rope,
    RotaryAttend,
    Router,
    RouterSpec,
    Sampler,
    Stream,
    Target,
    hookimpl,
)
from xllm.backend.accelerator import DeviceHooks, PooledGraphs, Projection, Sender
from xllm.backend.ops.clamp import ClampSpec
from xllm.backend.ops.clamped_swiglu import ClampedSwigluSpec
from xllm.backend.ops.expert_affine import ExpertAffineSpec
from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.head_linear import HeadLinearSpec
from xllm.backend.ops.layer_norm import LayerNormSpec
from xllm.backend.ops.lora import LoraSpec
from xllm.backend.ops.mrope import MropeSpec
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.backend.ops.plain_activation import PlainActivationSpec
from xllm.backend.ops.qk_norm import QkNormSpec
from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.backend.ops.scale_columns import ScaleColumnsSpec
from xllm.backend.ops.scan import ScanSpec
from xllm.backend.ops.select_rows import SelectRowsSpec
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm.backend.ops.soft_cap import SoftCapSpec
from xllm_cuda import Options
from xllm_cuda.attention import PagedAttention, bucket_of, supports
from xllm_cuda.collectives import OrderedCollectives
from xllm_cuda.flash import FlashPrefill, flash_fits
from xllm_cuda.gpu import Gpu
from xllm_cuda.kernels.activation import Gated, activate
from xllm_cuda.kernels.clamp import clamp
from xllm_cuda.kernels.clamped_swiglu import clamped_swiglu
from xllm_cuda.kernels.expert_affine import expert_affine
from xllm_cuda.kernels.gate import gate
from xllm_cuda.kernels.lora import SlottedLora
from xllm_cuda.kernels.matmul import Matmul
from xllm_cuda.kernels.norm import QkNorm, RowNorm
from xllm_cuda.kernels.packed_attention import MAX_HEAD_SIZE, PackedAttention
from xllm_cuda.kernels.query_temperature import query_temperature
from xllm_cuda.kernels.rope import Rotary
from xllm_cuda.kernels.router import TopKRouter
from xllm_cuda.kernels.sampler import RowSampler
from xllm_cuda.kernels.scan import Scan
from xllm_cuda.kernels.short_conv import ShortConv
from xllm_cuda.kernels.soft_cap import soft_cap
from xllm_cuda.packing import pack
from xllm_cuda.products import (
    GroupedMm,
    HeadProjection,
    ScaledMm,
    Table,
    fits_fp8_cores,
    scale_columns,
)
from xllm_cuda.sparse import PagedSparseAttention


class CudaHooks(DeviceHooks):
    """Triton kernels, cuBLAS for dense products, and CUDA graphs.

    With `Target.batch_invariant` it uses no library's product, since those choose their order of
    summing by the number of rows.
    """

    def __init__(self, api: Any, index: int, options: Options) -> None:
        super().__init__(api, index)
        properties = api.get_device_properties(index)
        self.gpu = Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)
        self._fp8_terms = 1 if options.fp8_activations else 2

    @hookimpl
    def xllm_graphs(self) -> Graphs:
        # Other threads may ask the driver for memory figures during a capture.
        return PooledGraphs(
            self.api, self.api.CUDAGraph, bucket_of, capture_error_mode="thread_local"
        )

    @hookimpl
    def xllm_attention(
        self, target: Target, stream: Stream, spec: AttentionSpec
    ) -> Attention | Candidates | None:
        if not supports(spec):
            return None
        arguments = self.gpu, target, spec, Sender(stream, target.device)
        paged = partial(PagedSparseAttention if spec.indexer else PagedAttention, *arguments)
        if target.batch_invariant or not flash_fits(target, spec):
            return paged()
        return Candidates({"triton": paged, "flash_prefill": partial(FlashPrefill, *arguments)})

    @hookimpl
    def xllm_rotary_attention(self, attention: Attention, rope: Rope) -> RotaryAttend | None:
        if not (isinstance(attention, PagedAttention) and isinstance(rope, Rotary)):
            return None
        if attention.spec.latent_size:
            return None

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cache: Any, plan: Any
        ) -> tuple[Tensor, Any]:
            return attention.attend(layer, q, k, v, cache, plan, rotation=rope.at(positions))

        return attend

    @hookimpl
    def xllm_embedding(self, target: Target, weight: Tensor | Quantized) -> Embedding:
        if isinstance(weight, Tensor) and not target.batch_invariant:
            return Projection(target, weight, None)
        return Table(self.gpu, target, weight)

    @hookimpl
    def xllm_linear(  # type: ignore[override]
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Linear | Candidates:
        if isinstance(weight, Tensor) and not target.batch_invariant:
            return Projection(target, weight, bias)

        native = fits_fp8_cores(self.gpu, target, weight)
        packed = cache(partial(pack, target, weight, native=native))

        def triton() -> Linear:
            return Matmul(self.gpu, target, packed(), bias=bias, fp8_terms=self._fp8_terms)

        if target.batch_invariant or not (native and ScaledMm.fits(weight)):
            return triton()
        kernels = {"triton": triton, "scaled_mm": lambda: ScaledMm(packed(), bias, self._fp8_terms)}
        return Candidates(kernels, share_weights=True)

    @hookimpl
    def xllm_grouped_matmul(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized
    ) -> Matmul | Candidates:
        native = fits_fp8_cores(self.gpu, target, weight)
        packed = cache(partial(pack, target, weight, gated=bool(spec.activation), native=native))

        def triton() -> Matmul:
            return Matmul(
                self.gpu, target, packed(), activation=spec.activation, fp8_terms=self._fp8_terms
            )

        is_dense = isinstance(weight, Tensor)
        if target.batch_invariant or not (is_dense and GroupedMm.fits(self.gpu, target, spec)):
            return triton()
        kernels = {"triton": triton, "grouped_mm": lambda: GroupedMm(spec, packed())}
        return Candidates(kernels, share_weights=True)

    @hookimpl
    def xllm_head_linear(self, target: Target, weight: Tensor) -> Linear:
        if target.batch_invariant:
            return HeadProjection(self.gpu, target, weight)
        return HeadLinearSpec().reference(target, weight)  # one batched product of cuBLAS

    @hookimpl
    def xllm_router(self, target: Target, spec: RouterSpec, bias: Tensor) -> Router:
        return TopKRouter(spec, bias.to(target.device, copy=True))

    @hookimpl
    def xllm_rope(self, target: Target, table: Tensor) -> Rope:
        return Rotary(table.to(target.device))

    @hookimpl
    def xllm_norm(self, target: Target, spec: NormSpec, weight: Tensor) -> Norm:
        return RowNorm(target, spec.eps, weight)

    @hookimpl
    def xllm_gated_activation(self, activation: Activation) -> GatedActivation:
        return Gated(activation)

    @hookimpl
    def xllm_sampler(self, target: Target, stream: Stream) -> Sampler:
        return RowSampler(Sender(stream, target.device), stable_ties=target.batch_invariant)

    @hookimpl
    def xllm_collectives(self, target: Target, group: Any) -> Collectives | None:
        return OrderedCollectives(group) if target.batch_invariant else None

    @hookimpl
    def xllm_op(self, target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
        match spec:
            case QkNormSpec():
                return QkNorm(weights["weight"].to(target.device, copy=True), spec.eps)
            case GateSpec():
                return partial(gate, spec.function)
            case ShortConvSpec():
                return ShortConv(target, spec, **weights)
            case ScanSpec():
                return Scan(target, spec, **weights)
            case MropeSpec():
                return Rotary(weights["table"].to(target.device), spec.axes)
            case SoftCapSpec():
                return partial(soft_cap, cap=spec.cap)
            case ScaleColumnsSpec():
                return partial(
                    scale_columns, factors=weights["factors"].to(target.device, copy=True)
                )
            case SelectRowsSpec():  # torch makes one pass over the rows, as a kernel would
                return spec.reference(target)
        return _encoder_op(target, spec, weights) or _family_op(target, spec, weights)


def _encoder_op(target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
    """The ops of text encoders, vision towers and speech encoders."""
    match spec:
        case PackedAttentionSpec() if spec.head_size <= MAX_HEAD_SIZE:
            return PackedAttention(target, spec, weights.get("bias"))
        case LayerNormSpec():
            return RowNorm(target, spec.eps, **weights, centered=True)
        case PlainActivationSpec():
            return partial(activate, spec.activation)
        case ClampSpec():
            return partial(clamp, spec)
    return None


def _family_op(target: Target, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
    """The ops that only a family or two of models need."""
    match spec:
        case ClampedSwigluSpec():
            return partial(clamped_swiglu, spec)
        case LoraSpec():
            return SlottedLora(target, spec)
        case ExpertAffineSpec():
            factors = weights["factors"].to(target.device, copy=True)
            biases = weights["biases"].to(target.device, copy=True)
            return partial(expert_affine, factors, biases)
        case QueryTemperatureSpec():
            return partial(query_temperature, spec)
    return None
