"""The soft cap on logits, in one pass where torch takes five."""

import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm_cuda.kernels import kernel
from xllm_cuda.kernels.activation import tanh

_BLOCK = tl.constexpr(1024)


@kernel
def _soft_cap(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, width: tl.tensor, cap: tl.tensor
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(x + row * x_stride + columns, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, cap * tanh(values / cap), columns < width)


def soft_cap(x: Tensor, *, cap: float) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _soft_cap[rows, ceil_div(width, _BLOCK.value)](
        out=out, x=x, x_stride=x.stride(0), width=width, cap=float(cap)
    )
    return out
