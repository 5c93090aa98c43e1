"""Quantized weights in plain torch. They take as little memory as they should, and are widened for each use."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.device import Target
from xllm.backend.quantized import Quantized


class Codes(nn.Module):
    """A `Quantized` on the device. Of 4-bit codes a byte holds two, the first in its low half."""

    def __init__(self, target: Target, weight: Quantized) -> None:
        super().__init__()
        self.kind, self.group, self.shape, self.dtype = (
            weight.kind,
            weight.group,
            weight.shape,
            target.activation_dtype,
        )
        codes = weight.codes.view(torch.uint8)
        if weight.bits == 4:
            codes = functional.pad(codes, (0, codes.shape[-1] % 2))
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        self.codes, self.scales, self.zeros = (
            nn.Buffer(x.contiguous().to(target.device, copy=True))
            for x in (codes, weight.scales, weight.zeros)
        )
        self.order = None if weight.order is None else nn.Buffer(weight.order.to(target.device))

    def __getitem__(self, index: Tensor | int | slice) -> Tensor:
        """Part of the weight, by its first axis, widened."""
        codes = self.codes[index]
        if self.kind == "int4":
            codes = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)[
                ..., : self.shape[-1]
            ]
        elif self.kind == "fp8":
            codes = codes.view(torch.float8_e4m3fn)
        scales, zeros = self.scales[index], self.zeros[index]
        part = Quantized(
            kind=self.kind,
            codes=codes,
            scales=scales,
            zeros=zeros,
            group=self.group,
            order=self.order,
        )
        return part.widened().to(self.dtype)
