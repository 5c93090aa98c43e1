"""Quantized weights as vendors' weight-only kernels take them: signed codes, and an offset."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from xllm.backend.device import Target
from xllm.backend.quantized import Quantized


def signed(weight: Quantized) -> tuple[Tensor, Tensor]:
    """The int8 codes and float32 offsets for which a weight is `(code + offset) * scale`."""
    middle = 1 << (weight.bits - 1)
    codes = (weight.codes - middle).view(torch.int8)  # uint8 wraps around
    return codes.contiguous(), middle - weight.zeros.float()


class SignedProjection(ABC):
    """A `Linear` of int4 or int8 weights on such a kernel. With int8 it is an `Embedding` too."""

    def __init__(self, target: Target, weight: Quantized) -> None:
        codes, offsets = signed(weight)
        self.kind = weight.kind
        self.group = weight.group
        self.codes = codes.to(target.device)
        """`[outputs, inputs]`. A subclass packs them if they have 4 bits."""
        self.scales = weight.scales.to(target.device, target.dtype, copy=True).contiguous()
        """`[outputs, groups]`, and so are the offsets."""
        self.offsets = offsets.to(target.device, target.dtype).contiguous()
        self.order = None if weight.order is None else weight.order.to(target.device, copy=True)

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor:
        """The product of contiguous rows whose columns are in the codes' order."""

    def __call__(self, x: Tensor) -> Tensor:
        ordered = x if self.order is None else x.index_select(1, self.order)
        return self.multiply(ordered.contiguous())

    def lookup(self, tokens: Tensor) -> Tensor:
        rows = Quantized(
            kind=self.kind,
            codes=self.codes.index_select(0, tokens),
            scales=self.scales.index_select(0, tokens),
            zeros=-self.offsets.index_select(0, tokens),
            group=self.group,
            order=self.order,
        )
        return rows.widened().to(self.scales.dtype)
