"""gpt-oss's SwiGLU, whose inputs are clamped."""

from collections.abc import Iterator

from attrs import frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.activation import GatedActivation


@frozen(kw_only=True)
class ClampedSwigluSpec(OpSpec[GatedActivation]):
    """`gate * sigmoid(alpha * gate) * (up + 1)` of each row's two halves.

    The gate is first clamped to at most `limit`, and `up` to within `limit` of zero.
    """

    name = "clamped_swiglu"

    alpha: float
    limit: float

    def reference(self, target: Target) -> GatedActivation:
        def activate(x: Tensor) -> Tensor:
            gate, up = x.float().chunk(2, dim=-1)
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
            return (gate * (self.alpha * gate).sigmoid() * (up + 1)).to(x.dtype)

        return activate

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        calls = [
            Call((data.random(rows, 2 * width, scale=scale),), strided=rows == 7)
            for rows, width, scale in [(1, 1, 1), (7, 37, 5), (3, 2880, 30)]
        ]
        yield Case("at 7", cls(alpha=1.702, limit=7.0), {}, calls)
