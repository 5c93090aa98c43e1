"""QK-norm as one op: the RMSNorm of each query head and each key head."""

from collections.abc import Iterator
from typing import Protocol

from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.norm import Norm, RmsNorm


class QkNorm(Protocol):
    """The norms of queries and keys. It may overwrite both."""

    def __call__(self, q: Tensor, k: Tensor, /) -> tuple[Tensor, Tensor]: ...


class NormEachHead(nn.Module):
    """A `QkNorm` made of two norms."""

    def __init__(self, q_norm: Norm, k_norm: Norm, head_size: int) -> None:
        super().__init__()
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.head_size = head_size

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        size = self.head_size
        return norm_heads(self.q_norm, q, size), norm_heads(self.k_norm, k, size)


def norm_heads(norm: Norm, x: Tensor, head_size: int) -> Tensor:
    normed, _ = norm(x.reshape(-1, head_size), None)
    return normed.view(len(x), -1)


@frozen(kw_only=True)
class QkNormSpec(OpSpec[QkNorm]):
    """QK-norm with a `[2, head_size]` weight in the activations' type: for queries, then keys.

    Models ask for it only where a plugin lists its feature, and otherwise use two norms.
    """

    name = "qk_norm"

    head_size: int
    eps: float

    @property
    def features(self) -> frozenset[str]:
        return frozenset({"qk_norm"})

    def reference(self, target: Target, weight: Tensor) -> QkNorm:
        q_norm, k_norm = (RmsNorm(target, each, self.eps) for each in weight)
        return NormEachHead(q_norm, k_norm, self.head_size)

    def probe(self, data: CaseData, rows: int, weight: Tensor) -> Iterator[Call]:
        q = data.random(rows, 10 * self.head_size)
        near_eps = data.random(rows, 3 * self.head_size, scale=max(self.eps, 1e-6) ** 0.5)
        yield Call((q, near_eps), strided=True)
