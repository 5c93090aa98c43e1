"""Gated activations: SwiGLU and GeGLU."""

import math

import torch
from torch import Tensor

from xllm.backend import Activation, ceil_div
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, fma, load_part, magnitude, store_part, where_at_least
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_SILU, _GELU, _GELU_TANH = range(3)
_KINDS: dict[Activation, int] = {"silu": _SILU, "gelu": _GELU, "gelu_tanh": _GELU_TANH}
_CHANNELS_PER_TASK = 1024


@function
def _normal_cdf(x: Vector) -> Vector:
    """From formula 7.1.26 of Abramowitz and Stegun, which gives erf to 1.5e-7."""
    t = 1.0 / fma(magnitude(x), 0.3275911 / math.sqrt(2.0), 1.0)

    series = fma(1.061405429, t, -1.453152027)
    series = fma(series, t, 1.421413741)
    series = fma(series, t, -0.284496736)
    series = fma(series, t, 0.254829592)

    tail = 0.5 * series * t * exp(-0.5 * x * x)
    return where_at_least(x, 0.0, 1.0 - tail, tail)


def _gate(task: Task, out: Pointer, x: Pointer, width: int, kind: int) -> None:
    first = task.column * _CHANNELS_PER_TASK
    end = min(first + _CHANNELS_PER_TASK, width)

    for row in range(task.start, task.stop):
        gates = at(x, row)
        ups = gates + width
        for i in range(first, end, WIDTH):
            count = width - i
            gate = load_part(gates + i, count)
            if kind == _SILU:
                activated = gate / (1.0 + exp(0.0 - gate))
            elif kind == _GELU:
                activated = gate * _normal_cdf(gate)
            else:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
                minus_2y = -math.sqrt(8.0 / math.pi) * gate * fma(gate * gate, 0.044715, 1.0)
                activated = gate / (1.0 + exp(minus_2y))
            store_part(at(out, row) + i, activated * load_part(ups + i, count), count)


class Gated:
    """The activation of each row's first half, times its second half."""

    def __init__(self, launch: Launcher, activation: Activation) -> None:
        self._launch = launch
        self._kind = _KINDS[activation]

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        out = torch.empty(len(x), width, dtype=torch.float32)
        columns = ceil_div(width, _CHANNELS_PER_TASK)
        self._launch(
            _gate, out, x, width, self._kind, rows=len(x), rows_per_task=4, columns=columns
        )
        return out
