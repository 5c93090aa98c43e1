"""Products with int4 and int8 weights, which the kernels widen as they read them."""

import torch
import torch_npu
from attrs import evolve
from torch import Tensor

from xllm.backend import Activation, Quantized, Target
from xllm.backend.accelerator import SignedProjection, signed
from xllm_npu.ops import Experts

_MAX_WIDTH = 65535
_OUTPUTS_AT_ONCE = 65536 - 256  # a vocabulary may be wider than the kernel takes
_GROUP_UNIT = 32
_CODES_IN_A_WORD = 8


class QuantizedProjection(SignedProjection):
    """The weight-only matmul. Weights are passed transposed, so a row of a table stays whole."""

    def __init__(self, target: Target, weight: Quantized, bias: Tensor | None) -> None:
        super().__init__(target, weight)
        if weight.bits == 4:
            self.codes = _packed(self.codes)
        is_one_group = self.scales.shape[1] == 1
        self._group_size = 0 if is_one_group else weight.group

        bias_dtype = torch.float32 if target.dtype == torch.bfloat16 else target.dtype
        self._bias = None if bias is None else bias.to(target.device, bias_dtype, copy=True)

    @staticmethod
    def supports(weight: Quantized) -> bool:
        inputs = weight.shape[-1]
        return (
            inputs <= _MAX_WIDTH
            and (weight.group >= inputs or weight.group % _GROUP_UNIT == 0)
            and (weight.bits == 8 or inputs % _CODES_IN_A_WORD == 0)
        )

    def multiply(self, x: Tensor) -> Tensor:
        firsts = range(0, len(self.codes), _OUTPUTS_AT_ONCE)
        parts = [self._part(x, slice(first, first + _OUTPUTS_AT_ONCE)) for first in firsts]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _part(self, x: Tensor, outputs: slice) -> Tensor:
        product: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            x,
            self.codes[outputs].T,
            self.scales[outputs].T,
            self.offsets[outputs].T,
            bias=None if self._bias is None else self._bias[outputs],
            antiquant_group_size=self._group_size,
        )
        return product


class QuantizedExperts(Experts):
    """The weight-only grouped matmul.

    It has groups of scales for int4 only. So int8 in groups runs as two int4 matrices side by side,
    its high and its low digits, on each input twice.
    """

    def __init__(self, target: Target, weight: Quantized, activation: Activation | None) -> None:
        self._order = None if weight.order is None else weight.order.to(target.device, copy=True)
        self._repeats = weight.bits == 8 and weight.scales.shape[-1] > 1
        if self._repeats:
            weight = _as_digits(weight)

        def for_kernel(per_group: Tensor) -> list[Tensor]:
            by_input = per_group.transpose(1, 2).squeeze(1)
            return [by_input.to(target.device, target.dtype, copy=True).contiguous()]

        codes, offsets = signed(weight)
        super().__init__(
            codes.to(target.device),
            activation,
            antiquant_scale=for_kernel(weight.scales),
            antiquant_offset=for_kernel(offsets),
        )
        if weight.bits == 4:
            self._weight = _packed(self._weight.flatten(0, 1)).view(*self._weight.shape[:2], -1)

    @staticmethod
    def supports(weight: Quantized) -> bool:
        _, outputs, inputs = weight.shape
        has_whole_groups = inputs % weight.group == 0 and weight.group % _GROUP_UNIT == 0
        return (
            max(2 * inputs, outputs) <= _MAX_WIDTH
            and (weight.group >= inputs or has_whole_groups)
            and outputs % _CODES_IN_A_WORD == 0
        )

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        if self._order is not None:
            x = x.index_select(1, self._order)
        return super().__call__(x.repeat(1, 2) if self._repeats else x, counts)


def _as_digits(weight: Quantized) -> Quantized:
    """`code - zero` is `16 * (high - zero's high) + (low - zero's low)`."""
    return evolve(
        weight,
        kind="int4",
        codes=torch.cat([weight.codes // 16, weight.codes % 16], dim=-1),
        scales=torch.cat([weight.scales * 16, weight.scales], dim=-1),
        zeros=torch.cat([weight.zeros // 16, weight.zeros % 16], dim=-1),
    )


def _packed(codes: Tensor) -> Tensor:
    """A matrix of int4 codes, with eight of a row in each int32."""
    words: Tensor = torch_npu.npu_convert_weight_to_int4pack(codes.to(torch.int32))
    return words
