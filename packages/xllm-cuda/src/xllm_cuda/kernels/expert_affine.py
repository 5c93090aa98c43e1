"""A factor and a bias for each expert, on rows that are sorted by expert."""

import triton
import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm_cuda.kernels import kernel

_BLOCK = 1024


@kernel
def _expert_affine(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    counts: tl.tensor,
    factors: tl.tensor,
    biases: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, PADDED_EXPERTS)
    ends = tl.cumsum(tl.load(counts + experts, experts < EXPERTS, other=0), 0)
    expert = tl.minimum(tl.sum((ends <= row).to(tl.int32), 0), EXPERTS - 1)

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    values = tl.load(x + row * x_stride + columns, mask).to(tl.float32)
    bias = tl.load(biases + expert * WIDTH + columns, mask)
    tl.store(out + row * WIDTH + columns, values * tl.load(factors + expert) + bias, mask)


def expert_affine(factors: Tensor, biases: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    experts, width = biases.shape
    out = x.new_empty(x.shape)
    _expert_affine[len(x), ceil_div(width, _BLOCK)](
        out=out,
        x=x,
        x_stride=x.stride(0),
        counts=counts,
        factors=factors,
        biases=biases,
        EXPERTS=experts,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out
