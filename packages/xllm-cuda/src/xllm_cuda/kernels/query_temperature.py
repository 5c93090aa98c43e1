"""Attention temperature tuning: queries grow with their position."""

import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm_cuda.kernels import kernel

_BLOCK = 1024


@kernel
def _query_temperature(
    out: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    positions: tl.tensor,
    gain: tl.tensor,
    PERIOD: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    periods = (tl.load(positions + row) + OFFSET) // PERIOD
    factor = 1 + gain * tl.log(1 + periods.to(tl.float32))

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    values = tl.load(q + row * q_stride + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * factor, mask)


def query_temperature(spec: QueryTemperatureSpec, q: Tensor, positions: Tensor) -> Tensor:
    rows, width = q.shape
    out = q.new_empty(rows, width)
    _query_temperature[rows, ceil_div(width, _BLOCK)](
        out=out,
        q=q,
        q_stride=q.stride(0),
        positions=positions,
        gain=float(spec.gain),
        PERIOD=spec.period,
        OFFSET=spec.offset,
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out
