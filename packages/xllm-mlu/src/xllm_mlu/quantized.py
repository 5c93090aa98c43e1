"""Products with int4 and int8 weights, which the kernel widens as it reads them."""

import torch
import torch_mlu_ops
from torch import Tensor

from xllm.backend import Quantized, Target
from xllm.backend.accelerator import SignedProjection

_GROUP_SIZES = (64, 128, 256, 512)


class QuantizedProjection(SignedProjection):
    """The weight-only matmul.

    It takes no zero points. Their part of the product is a second, small one: of each group's sum
    of inputs, with its offset times its scale.
    """

    def __init__(self, target: Target, weight: Quantized, bias: Tensor | None) -> None:
        super().__init__(target, weight)
        self._bits = weight.bits
        if weight.bits == 4:  # the first of two is in a byte's low half
            self.codes = (self.codes[:, ::2] & 15) | (self.codes[:, 1::2] * 16)

        self._kernel_scales = self.scales
        if self.scales.shape[1] == 1:
            self._kernel_scales = weight.scales.flatten().to(target.device, copy=True)
        self._shifts = self.offsets * self.scales if self.offsets.any() else None
        self._bias = None if bias is None else bias.to(target.device, target.dtype, copy=True)

    @staticmethod
    def supports(target: Target, weight: Quantized) -> bool:
        inputs = weight.shape[-1]
        has_whole_groups = weight.group in _GROUP_SIZES and inputs % weight.group == 0
        return (
            target.dtype != torch.float32
            and (weight.group >= inputs or has_whole_groups)
            and inputs * weight.bits % 8 == 0
        )

    def multiply(self, x: Tensor) -> Tensor:
        shifted = None
        if self._shifts is not None:
            group_sums = x.view(len(x), self._shifts.shape[1], -1).sum(-1)
            shifted = group_sums @ self._shifts.T

        product: Tensor = torch_mlu_ops.weight_only_quant_matmul(
            x,
            self.codes,
            self._kernel_scales,
            None,  # zero points
            self._bias,
            shifted,  # added to the product
            "none",  # the activation
            self._bits,
        )
        return product
