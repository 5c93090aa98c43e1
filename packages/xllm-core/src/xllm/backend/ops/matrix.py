"""Weights on the device, as the reference's ops keep them."""

from collections.abc import Callable

import torch
from attrs import evolve
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.device import Target
from xllm.backend.quantized import Quantized

_JUDGED_AT_EACH_END = 32
_JUDGED_BETWEEN = 192


def keep_tensor(weight: Tensor, target: Target) -> Tensor:
    """A copy on the device, in the activations' type."""
    return nn.Buffer(weight.to(target.activation_dtype, copy=True).contiguous().to(target.device))


def keep_matrix(weight: Tensor | Quantized, target: Target) -> "Tensor | Codes":
    return Codes(target, weight) if isinstance(weight, Quantized) else keep_tensor(weight, target)


def some_outputs(count: int) -> Tensor:
    """Indices that are enough to judge a product by: both ends, and a spread between them."""
    ends = torch.arange(min(count, _JUDGED_AT_EACH_END))
    spread = torch.linspace(0, count - 1, _JUDGED_BETWEEN).long()
    return torch.tensor(sorted({*torch.cat([ends, spread, count - 1 - ends]).tolist()}))


def widened_part(weight: Tensor | Quantized, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """In float32 on the host. `pick` takes rows, and must leave the last axis alone."""
    if isinstance(weight, Tensor):
        return pick(weight).float()
    codes = pick(weight.codes.view(torch.uint8)).view(weight.codes.dtype)
    return evolve(
        weight, codes=codes, scales=pick(weight.scales), zeros=pick(weight.zeros)
    ).widened()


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
