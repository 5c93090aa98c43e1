"""A factor and a bias for each expert, on rows that are sorted by expert."""

from collections.abc import Callable, Iterator

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


class ExpertAffine(nn.Module):
    """The reference. No shape depends on data, so a graph can hold it."""

    def __init__(self, target: Target, factors: Tensor, biases: Tensor) -> None:
        super().__init__()
        self.factors = nn.Buffer(factors.to(target.device, copy=True))
        self.biases = nn.Buffer(biases.to(target.device, copy=True))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        rows = torch.arange(len(x), device=x.device)[:, None]
        experts = (rows >= counts.cumsum(0)[:-1]).sum(1)
        factors = self.factors.index_select(0, experts)[:, None]
        return (x * factors + self.biases.index_select(0, experts)).to(x.dtype)


@frozen
class ExpertAffineSpec(OpSpec[Callable[[Tensor, Tensor], Tensor]]):
    """`x * factors[expert] + biases[expert]`, called with `x` and `counts` like a grouped product.

    `factors` is `[experts]` and `biases` is `[experts, width]`, both in float32. Rows past the
    counted ones go with the last expert.
    """

    name = "expert_affine"

    def reference(self, target: Target, factors: Tensor, biases: Tensor) -> ExpertAffine:
        return ExpertAffine(target, factors, biases)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        rows_and_counts = [(1, [0, 0, 0, 0, 1]), (24, [3, 0, 20, 1, 0]), (9, [2, 0, 4, 0, 0])]
        for width in (37, 2880):
            calls = [
                Call((data.random(rows, width), torch.tensor(counts, dtype=torch.int32)))
                for rows, counts in rows_and_counts
            ]
            weights = {"factors": data.random(5), "biases": data.random(5, width)}
            yield Case(f"a width of {width}", cls(), weights, calls)
