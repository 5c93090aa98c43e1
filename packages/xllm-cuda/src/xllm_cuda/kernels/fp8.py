"""Activations for FP8 tensor cores.

The first term is a row rounded to FP8. With the rounded remainder as a second term, their sum is
about as precise as bfloat16.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm_cuda.kernels import kernel

TOLERANCES = {1: 0.15, 2: 0.0}
"""By the number of terms, the error that a product may have if that is more than usual."""

_LARGEST_FP8 = tl.constexpr(448.0)
_BLOCK = tl.constexpr(4096)


@kernel
def _split_into_fp8(
    terms: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride
    terms += row * TERMS * width

    largest = tl.full((_BLOCK,), 1e-30, tl.float32)
    for start in range(0, width, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        values = tl.load(x + columns, columns < width, 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = tl.max(largest) / _LARGEST_FP8
    tl.store(scales + row * TERMS + tl.arange(0, TERMS), scale)

    for start in range(0, width, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        values = tl.load(x + columns, columns < width, 0.0).to(tl.float32) / scale
        rounded = values.to(tl.float8e4nv)
        tl.store(terms + columns, rounded, columns < width)
        if TERMS == 2:
            remainder = values - rounded.to(tl.float32)
            tl.store(terms + width + columns, remainder.to(tl.float8e4nv), columns < width)


def split_into_fp8(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`[rows, count, width]` terms, and their `[rows, count]` scales."""
    rows, width = x.shape
    terms = x.new_empty(rows, count, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, count, dtype=torch.float32)
    _split_into_fp8[rows,](
        terms=terms, scales=scales, x=x, x_stride=x.stride(0), width=width, TERMS=count, num_warps=8
    )
    return terms, scales
