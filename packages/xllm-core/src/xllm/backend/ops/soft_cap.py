"""The soft cap on a model's logits."""

from collections.abc import Callable, Iterator

from attrs import frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


@frozen(kw_only=True)
class SoftCapSpec(OpSpec[Callable[[Tensor], Tensor]]):
    """`cap * tanh(x / cap)`, for rows of any width."""

    name = "soft_cap"
    in_graphs = False

    cap: float

    def reference(self, target: Target) -> Callable[[Tensor], Tensor]:
        return lambda x: ((x.float() / self.cap).tanh() * self.cap).to(x.dtype)

    def probe(self, data: CaseData, rows: int) -> Iterator[Call]:
        yield Call((data.random(rows, 1001, scale=self.cap),))

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        calls = [
            Call((data.random(rows, width, scale=scale),), strided=rows == 7)
            for rows, width, scale in [(1, 1, 10), (7, 37, 1000), (3, 20_001, 30)]
        ]
        yield Case("at 30", cls(cap=30.0), {}, calls)
