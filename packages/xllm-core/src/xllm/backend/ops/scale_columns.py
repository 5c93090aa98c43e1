"""A factor for each column of the activations. It undoes the balancing of a quantized matrix."""

from collections.abc import Callable, Iterator

from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


class ScaleColumns(nn.Module):
    """The reference. Its factors stay in float32, since they may span many powers of two."""

    def __init__(self, target: Target, factors: Tensor) -> None:
        super().__init__()
        self.factors = nn.Buffer(factors.to(target.device, copy=True))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.factors).to(x.dtype)


@frozen
class ScaleColumnsSpec(OpSpec[Callable[[Tensor], Tensor]]):
    """`x * factors`, where `factors` is `[width]` in float32."""

    name = "scale_columns"
    optional = True

    def reference(self, target: Target, factors: Tensor) -> ScaleColumns:
        return ScaleColumns(target, factors)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for width in (1, 37, 576):
            calls = [Call((data.random(rows, width),), strided=rows == 7) for rows in (1, 7, 33)]
            yield Case(f"a width of {width}", cls(), {"factors": data.random(width)}, calls)
