"""Values held between two bounds, as Gemma 4's vision tower clips around its projections."""

import math
from collections.abc import Callable, Iterator

from attrs import frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


@frozen(kw_only=True)
class ClampSpec(OpSpec[Callable[[Tensor], Tensor]]):
    """`torch.clamp`, for rows of any width. A bound may be infinite."""

    name = "clamp"

    low: float
    high: float

    def reference(self, target: Target) -> Callable[[Tensor], Tensor]:
        return lambda x: x.clamp(self.low, self.high)

    def probe(self, data: CaseData, rows: int) -> Iterator[Call]:
        yield Call((data.random(rows, 101, scale=10),))

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for low, high in [(-0.5, 1.25), (-math.inf, 0.25)]:
            calls = [Call((data.random(1, 1),)), Call((data.random(7, 37),), strided=True)]
            yield Case(f"from {low} to {high}", cls(low=low, high=high), {}, calls)
