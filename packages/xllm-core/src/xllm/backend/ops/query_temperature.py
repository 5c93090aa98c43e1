"""Attention temperature tuning: queries grow with their position, as in Llama 4."""

from collections.abc import Callable, Iterator

from attrs import frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


@frozen(kw_only=True)
class QueryTemperatureSpec(OpSpec[Callable[[Tensor, Tensor], Tensor]]):
    """`q * (1 + gain * log(1 + (position + offset) // period))`, called with `q` and positions."""

    name = "query_temperature"

    gain: float
    period: int
    offset: int = 0

    def reference(self, target: Target) -> Callable[[Tensor, Tensor], Tensor]:
        def scale(q: Tensor, positions: Tensor) -> Tensor:
            periods = (positions + self.offset) // self.period
            factors = 1 + self.gain * (1 + periods.float()).log()
            return (q * factors[:, None]).to(q.dtype)

        return scale

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        calls = [
            Call((data.random(rows, width), data.integers(below, rows)), strided=rows == 33)
            for rows, width, below in [(1, 1, 9), (33, 37, 12), (3, 5120, 2**23)]
        ]
        yield Case("every third position", cls(gain=0.5, period=3, offset=1), {}, calls)
