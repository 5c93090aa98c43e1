"""LayerNorm, fused with the residual sum."""

from collections.abc import Iterator

from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.cases import ROW_COUNTS, Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.matrix import keep_tensor
from xllm.backend.ops.norm import Norm


class LayerNorm(nn.Module):
    """The reference's LayerNorm."""

    def __init__(self, target: Target, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        super().__init__()
        self.weight = keep_tensor(weight, target)
        self.bias = None if bias is None else keep_tensor(bias, target)
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        bias = None if self.bias is None else self.bias.float()
        normed = functional.layer_norm(
            total.float(), self.weight.shape, self.weight.float(), bias, self.eps
        )
        return normed.to(x.dtype), total


@frozen(kw_only=True)
class LayerNormSpec(OpSpec[Norm]):
    """A `Norm` that also subtracts the mean. `weight` and `bias`, if any, are as for `NormSpec`.

    A pre-norm layer carries the sum on as its residual, and a post-norm layer the normed rows.
    """

    name = "layer_norm"

    width: int
    eps: float

    def reference(self, target: Target, weight: Tensor, bias: Tensor | None = None) -> Norm:
        return LayerNorm(target, weight, bias, self.eps)

    def probe(
        self, data: CaseData, rows: int, weight: Tensor, bias: Tensor | None = None
    ) -> Iterator[Call]:
        yield Call((data.random(rows, self.width), data.random(rows, self.width)))
        near_eps = data.random(rows, self.width, scale=max(self.eps, 1e-6) ** 0.5)
        yield Call((near_eps, None), strided=True)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        scales = (1, 1e-3, 300, 1, 1, 1)  # where eps matters, and where float16 squares overflow
        for width, biased in [(1, True), (37, False), (384, True)]:
            calls = []
            for rows, scale in zip(ROW_COUNTS, scales, strict=True):
                x = data.random(rows, width, scale=scale).abs()  # so that the mean matters
                residual = data.random(rows, width, scale=scale)
                calls += [Call((x, None)), Call((x, residual), strided=rows == 3)]
            weights = _weights(data, width, biased)
            yield Case(f"width {width}", cls(width=width, eps=1e-5), weights, calls)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        call = Call((data.random(1024, 768), data.random(1024, 768)))
        return Case("1024 rows", cls(width=768, eps=1e-5), _weights(data, 768, True), [call])


def _weights(data: CaseData, width: int, biased: bool) -> dict[str, Tensor | None]:
    dtype = data.target.activation_dtype
    weight = data.random(width).to(dtype)
    return {"weight": weight, "bias": data.random(width).to(dtype) if biased else None}
