"""Activations: plain, and gated as in SwiGLU and GeGLU."""

import triton.language as tl
from torch import Tensor

from xllm.backend import Activation, ceil_div
from xllm.backend.ops.plain_activation import QUICK_GELU_SLOPE, PlainActivation
from xllm_cuda.kernels import Varying, kernel

ACTIVATION_CODES = {
    None: 0,
    "silu": 1,
    "gelu": 2,
    "gelu_tanh": 3,
    "quick_gelu": 4,
    "relu": 5,
    "tanh": 6,
}
"""Kernels choose the activation as they run, so that they have fewer variants."""

_SILU = tl.constexpr(ACTIVATION_CODES["silu"])
_GELU = tl.constexpr(ACTIVATION_CODES["gelu"])
_QUICK_GELU = tl.constexpr(ACTIVATION_CODES["quick_gelu"])
_RELU = tl.constexpr(ACTIVATION_CODES["relu"])
_TANH = tl.constexpr(ACTIVATION_CODES["tanh"])
_QUICK_GELU_SLOPE = tl.constexpr(QUICK_GELU_SLOPE)
_ROOT_OF_8_OVER_PI = tl.constexpr(1.5957691216057308)
_BLOCK = 1024


@kernel
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@kernel
def gate(x: tl.tensor, up: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """The activation of `x`, times `up`."""
    if activation == _SILU:
        factor = tl.sigmoid(x)
    elif activation == _GELU:
        factor = 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    else:  # gelu_tanh, where (1 + tanh(y)) / 2 is sigmoid(2y)
        factor = tl.sigmoid(x * _ROOT_OF_8_OVER_PI * (1 + 0.044715 * x * x))
    return x * factor * up


@kernel
def _plain_activation(
    x: tl.tensor, x_stride: tl.tensor, width: tl.tensor, activation: Varying, BLOCK: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + tl.program_id(0).to(tl.int64) * x_stride + columns
    values = tl.load(pointers, columns < width).to(tl.float32)

    if activation == _QUICK_GELU:
        result = values * tl.sigmoid(_QUICK_GELU_SLOPE * values)
    elif activation == _RELU:
        result = tl.where(values < 0, 0.0, values)
    elif activation == _TANH:
        result = tanh(values)
    else:
        result = gate(values, 1.0, activation)
    tl.store(pointers, result, columns < width)


def activate(activation: PlainActivation, x: Tensor) -> Tensor:
    """The activation of each value, written over it."""
    rows, width = x.shape
    _plain_activation[rows, ceil_div(width, _BLOCK)](
        x=x,
        x_stride=x.stride(0),
        width=width,
        activation=ACTIVATION_CODES[activation],
        BLOCK=_BLOCK,
    )
    return x


@kernel
def _gated_activation(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    activation: Varying,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width

    x += row * x_stride
    if INTERLEAVED:
        both = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
        gates, ups = tl.load(x + both, both < 2 * width).reshape(BLOCK, 2).split()
    else:
        gates = tl.load(x + columns, mask)
        ups = tl.load(x + width + columns, mask)
    result = gate(gates.to(tl.float32), ups.to(tl.float32), activation)
    tl.store(out + row * width + columns, result, mask)


class Gated:
    """The activation of a row's first half, times its second half. Or of even and odd columns."""

    def __init__(self, activation: Activation, *, interleaved: bool = False) -> None:
        self._interleaved = interleaved
        self._activation = ACTIVATION_CODES[activation]

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        out = x.new_empty(len(x), width)
        _gated_activation[len(x), ceil_div(width, _BLOCK)](
            out=out,
            x=x,
            x_stride=x.stride(0),
            width=width,
            activation=self._activation,
            INTERLEAVED=self._interleaved,
            BLOCK=_BLOCK,
        )
        return out
