"""RMSNorm, fused with the residual sum."""

from collections.abc import Iterator
from typing import Protocol

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import ROW_COUNTS, Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.matrix import keep_tensor


class Norm(Protocol):
    """An RMSNorm that adds the residual first."""

    def __call__(self, x: Tensor, residual: Tensor | None, /) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `x + residual`, and that sum."""


class RmsNorm(nn.Module):
    """The reference's `Norm`."""

    def __init__(self, target: Target, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight = keep_tensor(weight, target)
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        wide = total.float()
        normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        return normed.to(x.dtype) * self.weight, total


@frozen(kw_only=True)
class NormSpec(OpSpec[Norm]):
    """An RMSNorm, whose weight comes in the activations' type."""

    name = "norm"

    width: int
    eps: float

    def reference(self, target: Target, weight: Tensor) -> Norm:
        return RmsNorm(target, weight, self.eps)

    def probe(self, data: CaseData, rows: int, weight: Tensor) -> Iterator[Call]:
        yield Call((data.random(rows, self.width), data.random(rows, self.width)))
        near_eps = data.random(rows, self.width, scale=max(self.eps, 1e-6) ** 0.5)
        yield Call((near_eps, None), strided=True)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        scales = (1, 1e-3, 300, 1, 1, 1)  # where eps matters, and where float16 squares overflow
        for width in (1, 37, 960):
            weight = data.random(width).to(data.target.activation_dtype)
            calls = []
            for rows, scale in zip(ROW_COUNTS, scales, strict=True):
                x = data.random(rows, width, scale=scale)
                residual = data.random(rows, width, scale=scale)
                calls += [Call((x, None)), Call((x, residual), strided=rows == 3)]
            yield Case(f"width {width}", cls(width=width, eps=1e-5), {"weight": weight}, calls)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        weight = data.random(2048).to(data.target.activation_dtype)
        call = Call((data.random(256, 2048), data.random(256, 2048)))
        return Case("256 rows", cls(width=2048, eps=1e-5), {"weight": weight}, [call])
