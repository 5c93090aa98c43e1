"""Gated activations: SwiGLU and GeGLU."""

import triton.language as tl
from torch import Tensor

from xllm.backend import Activation, ceil_div
from xllm_cuda.kernels import kernel

_BLOCK = 1024
_ROOT_OF_8_OVER_PI = tl.constexpr(1.5957691216057308)


@kernel
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        factor = tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    else:  # gelu_tanh, where (1 + tanh(y)) / 2 is sigmoid(2y)
        factor = tl.sigmoid(x * _ROOT_OF_8_OVER_PI * (1 + 0.044715 * x * x))
    return x * factor


@kernel
def _gated_activation(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH

    pointers = x + row * x_stride + columns
    gate = tl.load(pointers, mask).to(tl.float32)
    up = tl.load(pointers + WIDTH, mask).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, ACTIVATION) * up, mask)


class Gated:
    """The activation of a row's first half, times its second half."""

    def __init__(self, activation: Activation) -> None:
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        _gated_activation[len(x), ceil_div(width, _BLOCK)](
            out=out,
            x=x,
            x_stride=x.stride(0),
            WIDTH=width,
            ACTIVATION=self._activation,
            BLOCK=_BLOCK,
        )
        return out
