"""Gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from xllm.backend import Activation
from xllm_cuda.kernels import kernel

_BLOCK = 1024


@kernel
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        share = tl.sigmoid(x)
    elif KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    else:  # (1 + tanh(y)) / 2 is the sigmoid of 2y, and the factor is the root of 8 / pi
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    return x * share


@kernel
def _gate(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, x + row * stride + columns
    gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, KIND) * up, inside)


class Gated:
    def __init__(self, activation: Activation) -> None:
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        _gate[len(x), triton.cdiv(width, _BLOCK)](
            out, x, x.stride(0), width, self._activation, _BLOCK
        )
        return out
