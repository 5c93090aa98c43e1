"""Projections, token tables and experts on the Triton matmul, and torch's kernels for the same."""

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import GroupedSpec, Quantized, Target
from xllm_cuda import packing
from xllm_cuda.gpu import Gpu
from xllm_cuda.kernels.activation import Gated
from xllm_cuda.kernels.fp8 import TOLERANCES, split_into_fp8
from xllm_cuda.kernels.lookup import look_up
from xllm_cuda.kernels.matmul import Matmul

_ALIGNMENT = 16  # bytes, which torch's kernels demand of every row
_MAX_GROUPED_EXPERTS = 1023  # one thread of a block prepares each


class Table(Matmul):
    """A token table, which is also the tied output head."""

    def __init__(self, gpu: Gpu, target: Target, weight: Tensor | Quantized) -> None:
        super().__init__(gpu, target, packing.pack(target, weight))
        self._inputs = weight.shape[-1]
        self._places = None
        if isinstance(weight, Quantized) and self.weight.columns is not None:
            self._places = packing.input_places(weight).to(target.device)

    def lookup(self, tokens: Tensor) -> Tensor:
        if self.weight.format is None:
            rows = functional.embedding(tokens, self.weight.values[0])
        else:
            rows = look_up(self.weight, tokens, self.dtype)
        if self._places is None:
            return rows[:, : self._inputs]
        return rows.index_select(1, self._places)


class HeadProjection:
    """A projection for each head, computed as if the heads were experts."""

    def __init__(self, gpu: Gpu, target: Target, weight: Tensor) -> None:
        self._matmul = Matmul(gpu, target, packing.pack(target, weight))

    def __call__(self, x: Tensor) -> Tensor:
        rows, heads, inputs = x.shape
        by_head = x.new_empty(heads, rows, inputs).copy_(x.transpose(0, 1))
        counts = x.new_full((heads,), rows, dtype=torch.int32)
        out = self._matmul(by_head.view(-1, inputs), counts)
        return out.view(heads, rows, -1).transpose(0, 1)


def scale_columns(x: Tensor, *, factors: Tensor) -> Tensor:
    """In one launch: torch multiplies in float32, and rounds as it stores."""
    return torch.mul(x, factors, out=x.new_empty(x.shape))


def fits_fp8_cores(gpu: Gpu, target: Target, weight: Tensor | Quantized) -> bool:
    """Whether the GPU's FP8 tensor cores can multiply this weight as it is stored."""
    if not (isinstance(weight, Quantized) and weight.kind == "fp8"):
        return False
    step = packing.STEP_INPUTS[packing.NATIVE_FP8]
    has_whole_steps = weight.group >= weight.shape[-1] or weight.group % step == 0
    return gpu.has_fp8 and has_whole_steps and target.dtype == torch.bfloat16


class ScaledMm:
    """An FP8 projection with a scale for each output, on torch's `_scaled_mm`."""

    def __init__(self, weight: packing.Packed, bias: Tensor | None, terms: int) -> None:
        outputs = weight.outputs
        signs = weight.groups[0, :, :outputs].view(torch.float32)  # of each row's one group
        self._codes = weight.values[0, :outputs].T
        self._scales = weight.row_scales[:, :outputs] * signs
        self._bias = None if bias is None else bias.to(signs.device, copy=True)
        self._terms = terms
        self.tolerance = TOLERANCES[terms]

    @staticmethod
    def fits(weight: Tensor | Quantized) -> bool:
        assert isinstance(weight, Quantized)
        outputs, inputs = weight.shape
        is_aligned = inputs % packing.STEP_INPUTS[packing.NATIVE_FP8] == outputs % _ALIGNMENT == 0
        return is_aligned and weight.group >= inputs and weight.order is None

    def __call__(self, x: Tensor) -> Tensor:
        terms, scales = split_into_fp8(x, self._terms)
        out = torch._scaled_mm(
            terms.flatten(0, 1), self._codes, scales.view(-1, 1), self._scales, out_dtype=x.dtype
        )
        if self._terms == 2:
            out = out[0::2] + out[1::2]
        return out if self._bias is None else out + self._bias


class GroupedMm:
    """Experts in bfloat16 on torch's `_grouped_mm`, with the weights that the Triton kernel has."""

    def __init__(self, spec: GroupedSpec, weight: packing.Packed) -> None:
        self._weight = weight.values[:, : spec.outputs, : spec.inputs].transpose(1, 2)
        self._activation = Gated(spec.activation, interleaved=True) if spec.activation else None

    @staticmethod
    def fits(gpu: Gpu, target: Target, spec: GroupedSpec) -> bool:
        """On other GPUs and in other types, torch reads the counts on the host."""
        is_aligned = spec.inputs % _ALIGNMENT == spec.outputs % _ALIGNMENT == 0
        is_native = gpu.is_hopper_class and target.dtype == torch.bfloat16
        return is_native and is_aligned and spec.experts <= _MAX_GROUPED_EXPERTS

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out = torch._grouped_mm(x, self._weight, offs=counts.cumsum(0, dtype=torch.int32))
        return self._activation(out) if self._activation else out
