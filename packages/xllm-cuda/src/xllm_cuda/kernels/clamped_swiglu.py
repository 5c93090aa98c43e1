"""gpt-oss's SwiGLU, whose inputs are clamped."""

import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.clamped_swiglu import ClampedSwigluSpec
from xllm_cuda.kernels import kernel

_BLOCK = 1024


@kernel
def _clamped_swiglu(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH

    x += row * x_stride
    gate = tl.minimum(tl.load(x + columns, mask).to(tl.float32), limit)
    up = tl.load(x + WIDTH + columns, mask).to(tl.float32)
    up = tl.minimum(tl.maximum(up, -limit), limit)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(alpha * gate) * (up + 1), mask)


def clamped_swiglu(spec: ClampedSwigluSpec, x: Tensor) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    _clamped_swiglu[len(x), ceil_div(width, _BLOCK)](
        out=out,
        x=x,
        x_stride=x.stride(0),
        alpha=float(spec.alpha),
        limit=float(spec.limit),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out
