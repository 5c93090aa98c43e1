"""Weights on the device, as the reference's ops keep them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.device import Target
from xllm.backend.quantized import Quantized


def keep_tensor(weight: Tensor, target: Target) -> Tensor:
    """A copy on the device, in the activations' type."""
    return nn.Buffer(weight.to(target.activation_dtype, copy=True).contiguous().to(target.device))


def keep_matrix(weight: Tensor | Quantized, target: Target) -> "Tensor | Codes":
    return Codes(target, weight) if isinstance(weight, Quantized) else keep_tensor(weight, target)


class Codes(nn.Module):
    """A `Quantized` on the device. Of 4-bit codes a byte holds two, the first in its low half."""

    def __init__(self, target: Target, weight: Quantized) -> None:
        super().__init__()
        self.kind = weight.kind
        self.bits = weight.bits
        self.group = weight.group
        self.shape = weight.shape
        self.dtype = target.activation_dtype

        codes = weight.codes.view(torch.uint8)
        if weight.bits == 4:
            codes = functional.pad(codes, (0, codes.shape[-1] % 2))
            codes = codes[..., ::2] | (codes[..., 1::2] << 4)

        def keep(values: Tensor) -> Tensor:
            return nn.Buffer(values.contiguous().to(target.device, copy=True))

        self.codes = keep(codes)
        self.scales = keep(weight.scales)
        self.zeros = keep(weight.zeros)
        self.order = None if weight.order is None else keep(weight.order)

    def __getitem__(self, index: Tensor | int | slice) -> Tensor:
        """Part of the weight, by its first axis, widened."""
        codes = self.codes[index]
        if self.bits == 4:
            unpacked = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)
            codes = unpacked[..., : self.shape[-1]]
        elif self.kind == "fp8":
            codes = codes.view(torch.float8_e4m3fn)

        part = Quantized(
            kind=self.kind,
            codes=codes,
            scales=self.scales[index],
            zeros=self.zeros[index],
            group=self.group,
            order=self.order,
        )
        return part.widened().to(self.dtype)
