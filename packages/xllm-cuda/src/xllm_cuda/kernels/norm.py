"""RMSNorm, fused with the residual sum."""

import triton.language as tl
from torch import Tensor

from xllm.backend.accelerator import power_above
from xllm_cuda.kernels import kernel


@kernel
def _norm(
    out: tl.tensor,
    total: tl.tensor,
    total_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, sums = columns < WIDTH, total + row * total_stride + columns
    values = tl.load(sums, inside, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
        tl.store(sums, values, inside)
    normed = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(
        out + row * WIDTH + columns,
        normed * tl.load(weight + columns, inside).to(tl.float32),
        inside,
    )


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight, self._eps, self._block = weight, eps, power_above(len(weight))

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out, total = x.new_empty(x.shape), x if residual is None else residual
        _norm[len(x),](
            *(out, total, total.stride(0), x, x.stride(0), self._weight, self._eps),
            *(residual is not None, x.shape[1], self._block),
            num_warps=min(max(self._block // 256, 1), 16),
        )
        return out, total
