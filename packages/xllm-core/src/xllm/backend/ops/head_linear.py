"""A projection with a weight for each head, which latent attention's weight absorption needs."""

from collections.abc import Iterator

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.linear import Linear
from xllm.backend.ops.matrix import keep_tensor


class HeadProjection(nn.Module):
    """The reference's projection for each head."""

    def __init__(self, target: Target, weight: Tensor) -> None:
        super().__init__()
        self.weight = keep_tensor(weight, target)

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("rhi,hoi->rho", x, self.weight)


@frozen
class HeadLinearSpec(OpSpec[Linear]):
    """A projection of `[rows, heads, inputs]` with a `[heads, outputs, inputs]` weight."""

    name = "head_linear"

    def reference(self, target: Target, weight: Tensor) -> Linear:
        return HeadProjection(target, weight)

    def probe(self, data: CaseData, rows: int, weight: Tensor) -> Iterator[Call]:
        heads, _, inputs = weight.shape
        yield Call((data.random(rows, heads, inputs),))

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for heads, outputs, inputs in [(3, 21, 37), (2, 128, 64)]:
            weights = {"weight": data.weight(heads, outputs, inputs)}
            calls = [Call((data.random(rows, heads, inputs),)) for rows in (1, 7)]
            yield Case(f"{inputs} to {outputs}", cls(), weights, calls, multiplies=True)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        weights = {"weight": data.weight(16, 512, 128)}
        return Case("16 rows", cls(), weights, [Call((data.random(16, 16, 128),))])
