"""Values held between two bounds."""

import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.clamp import ClampSpec
from xllm_cuda.kernels import kernel

_BLOCK = tl.constexpr(1024)


@kernel
def _clamp(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(x + row * x_stride + columns, columns < width).to(tl.float32)
    values = tl.where(values < low, low, values)  # which keeps a NaN
    values = tl.where(values > high, high, values)
    tl.store(out + row * width + columns, values, columns < width)


def clamp(spec: ClampSpec, x: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _clamp[rows, ceil_div(width, _BLOCK.value)](
        out=out, x=x, x_stride=x.stride(0), width=width, low=float(spec.low), high=float(spec.high)
    )
    return out
