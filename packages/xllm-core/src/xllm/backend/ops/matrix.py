"""Weights on the device, as the reference's ops keep them."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.arithmetic import ceil_div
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
    fields = {name: pick(rows) for name, rows in weight.by_output.items() if name != "codes"}
    codes = pick(weight.codes.view(torch.uint8)).view(weight.codes.dtype)
    return weight.with_fields({**fields, "codes": codes}).widened()


class Codes(nn.Module):
    """A `Quantized` on the device, with its codes packed.

    A code is cut into pieces of 8, 4, 2 or 1 bits, each with a plane of bytes. A byte holds the
    pieces of neighbouring codes, the first in its lowest bits.
    """

    def __init__(self, target: Target, weight: Quantized) -> None:
        super().__init__()
        self.kind = weight.kind
        self.bits = weight.bits
        self.group = weight.group
        self.shape = weight.shape
        self.dtype = target.activation_dtype

        def keep(values: Tensor) -> Tensor:
            return nn.Buffer(values.contiguous().to(target.device, copy=True))

        fields = weight.by_output
        codes = fields.pop("codes").view(torch.uint8)
        planes = [_packed(codes >> shift, width) for shift, width in self._pieces()]
        self.codes = keep(torch.cat(planes, dim=-1))
        self._fields = list(fields)
        for name, rows in fields.items():
            setattr(self, name, keep(rows))
        self.order = None if weight.order is None else keep(weight.order)

    def __getitem__(self, index: Tensor | int | slice) -> Tensor:
        """Part of the weight, by its first axis, widened."""
        codes = self._unpacked(self.codes[index])
        if self.kind == "fp8":
            codes = codes.view(torch.float8_e4m3fn)

        fields = {name: getattr(self, name)[index] for name in self._fields}
        part = Quantized(kind=self.kind, codes=codes, group=self.group, order=self.order, **fields)
        return part.widened().to(self.dtype)

    def _pieces(self) -> list[tuple[int, int]]:
        """The lowest bit and the width of each."""
        return [(self.bits % width, width) for width in (8, 4, 2, 1) if self.bits & width]

    def _unpacked(self, planes: Tensor) -> Tensor:
        if self.bits == 8:
            return planes
        inputs = self.shape[-1]
        sizes = [ceil_div(inputs * width, 8) for _, width in self._pieces()]
        each_plane = planes.split_with_sizes(sizes, -1)
        terms: list[Tensor] = []
        for plane, (shift, width) in zip(each_plane, self._pieces(), strict=True):
            pieces = [plane // 2**first % 2**width for first in range(0, 8, width)]
            terms.append(torch.stack(pieces, dim=-1).flatten(-2)[..., :inputs] * 2**shift)
        return reduce(torch.add, terms)


def _packed(codes: Tensor, width: int) -> Tensor:
    """A plane of the codes' lowest bits."""
    per_byte = 8 // width
    pieces = functional.pad(codes & (2**width - 1), (0, -codes.shape[-1] % per_byte))
    return reduce(torch.add, [pieces[..., i::per_byte] << (i * width) for i in range(per_byte)])
