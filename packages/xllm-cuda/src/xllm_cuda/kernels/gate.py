"""The product of two activations, one of them through a function."""

import triton.language as tl
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.gate import GateFunction
from xllm_cuda.kernels import Varying, kernel

_BLOCK = 1024


@kernel
def _gate(
    out: tl.tensor,
    gates: tl.tensor,
    gates_stride: Varying,
    x: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    ONE_GATE: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH

    gate_columns = columns * 0 if ONE_GATE else columns
    gate = tl.load(gates + row * gates_stride + gate_columns, mask).to(tl.float32)
    if FUNCTION == "sigmoid":
        gate = tl.sigmoid(gate)
    elif FUNCTION == "silu":
        gate = gate * tl.sigmoid(gate)
    elif FUNCTION == "relu":
        gate = tl.where(gate < 0, 0.0, gate)

    values = tl.load(x + row * x_stride + columns, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * values, mask)


def gate(function: GateFunction, gates: Tensor, x: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    _gate[rows, ceil_div(width, _BLOCK)](
        out=out,
        gates=gates,
        gates_stride=gates.stride(0),
        x=x,
        x_stride=x.stride(0),
        WIDTH=width,
        ONE_GATE=gates.shape[1] == 1,
        FUNCTION=function,
        BLOCK=_BLOCK,
    )
    return out
