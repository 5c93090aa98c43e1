"""Activations: plain, and gated as in SwiGLU and GeGLU."""

import math

import torch
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.plain_activation import QUICK_GELU_SLOPE, PlainActivation
from xllm_cpu.jit.compiler import inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, fma, gelu, load_part, maximum, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_SILU, _GELU, _GELU_TANH, _QUICK_GELU, _RELU, _TANH = range(6)
_KINDS: dict[PlainActivation, int] = {
    "silu": _SILU,
    "gelu": _GELU,
    "gelu_tanh": _GELU_TANH,
    "quick_gelu": _QUICK_GELU,
    "relu": _RELU,
    "tanh": _TANH,
}
_CHANNELS_PER_TASK = 1024


@inlined
def _activated(x: Vector, kind: int) -> Vector:
    if kind == _SILU:
        return x / (1.0 + exp(0.0 - x))
    if kind == _GELU:
        return gelu(x)
    if kind == _GELU_TANH:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        minus_2y = -math.sqrt(8.0 / math.pi) * x * fma(x * x, 0.044715, 1.0)
        return x / (1.0 + exp(minus_2y))
    if kind == _QUICK_GELU:
        return x / (1.0 + exp(-QUICK_GELU_SLOPE * x))
    if kind == _RELU:
        return maximum(0.0, x)
    return 1.0 - 2.0 / (1.0 + exp(2.0 * x))


def _activate(task: Task, out: Pointer, x: Pointer, width: int, kind: int, is_gated: int) -> None:
    first = task.column * _CHANNELS_PER_TASK
    end = min(first + _CHANNELS_PER_TASK, width)

    for row in range(task.start, task.stop):
        gates = at(x, row)
        ups = gates + width
        for i in range(first, end, WIDTH):
            count = width - i
            result = _activated(load_part(gates + i, count), kind)
            if is_gated:
                result = result * load_part(ups + i, count)
            store_part(at(out, row) + i, result, count)


def _launch_into(
    launch: Launcher, out: Tensor, x: Tensor, activation: PlainActivation, is_gated: bool
) -> Tensor:
    rows, width = out.shape
    arguments = out, x, width, _KINDS[activation], is_gated
    columns = ceil_div(width, _CHANNELS_PER_TASK)
    launch(_activate, *arguments, rows=rows, rows_per_task=4, columns=columns)
    return out


def activate(launch: Launcher, activation: PlainActivation, x: Tensor) -> Tensor:
    """The activation of each value, written over it."""
    return _launch_into(launch, x, x, activation, is_gated=False)


class Gated:
    """The activation of each row's first half, times its second half."""

    def __init__(self, launch: Launcher, activation: PlainActivation) -> None:
        self._launch = launch
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), x.shape[1] // 2, dtype=torch.float32)
        return _launch_into(self._launch, out, x, self._activation, is_gated=True)
