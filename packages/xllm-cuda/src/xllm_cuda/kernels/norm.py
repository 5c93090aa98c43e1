"""RMSNorm, fused with the residual sum."""

import triton.language as tl
from torch import Tensor

from xllm.backend.accelerator import power_above
from xllm_cuda.kernels import kernel, warps_for


@kernel
def _rms_norm(
    out: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program normalises one row of `residual`. With `ADD`, it first adds `x` to it in place."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH

    residual_pointers = residual + row * residual_stride + columns
    values = tl.load(residual_pointers, mask, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(x + row * x_stride + columns, mask, 0.0).to(tl.float32)
        tl.store(residual_pointers, values, mask)

    mean_square = tl.sum(values * values) / WIDTH
    normed = values * tl.rsqrt(mean_square + eps)
    scale = tl.load(weight + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, normed * scale, mask)


class RmsNorm:
    """RMSNorm that updates the residual in place."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self._weight = weight
        self._eps = eps
        self._block = power_above(len(weight))
        self._warps = warps_for(self._block)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out = x.new_empty(x.shape)
        total = x if residual is None else residual
        _rms_norm[len(x),](
            out=out,
            residual=total,
            residual_stride=total.stride(0),
            x=x,
            x_stride=x.stride(0),
            weight=self._weight,
            eps=self._eps,
            ADD=residual is not None,
            WIDTH=x.shape[1],
            BLOCK=self._block,
            num_warps=self._warps,
        )
        return out, total
