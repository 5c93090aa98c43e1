"""Gated activations."""

import math
from typing import Any

import torch
from torch import Tensor

from xllm.backend import Activation
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, fma, load_part, maximum, store_part, where_at_least
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH

_SILU, _GELU, _GELU_TANH = range(3)
_KINDS: dict[Activation, int] = {"silu": _SILU, "gelu": _GELU, "gelu_tanh": _GELU_TANH}
_WIDTH_PER_TASK = 1024


@function
def _normal_cdf(x: Vector) -> Vector:
    """From formula 7.1.26 of Abramowitz and Stegun, which gives erf to 1.5e-7."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3275911 / math.sqrt(2.0), 1.0)
    series = fma(
        fma(fma(fma(1.061405429, t, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592
    )
    tail = 0.5 * series * t * exp(-0.5 * x * x)
    return where_at_least(x, 0.0, 1.0 - tail, tail)


def _gate(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, x, width, kind = arguments[0]
    for row in range(start, stop):
        for i in range(column * _WIDTH_PER_TASK, min((column + 1) * _WIDTH_PER_TASK, width), WIDTH):
            gate = load_part(at(x, row) + i, width - i)
            if kind == _SILU:
                gate = gate / (1.0 + exp(0.0 - gate))
            elif kind == _GELU:
                gate = gate * _normal_cdf(gate)
            else:  # (1 + tanh(y)) / 2 is the sigmoid of 2y
                gate = gate / (
                    1.0 + exp(-math.sqrt(8.0 / math.pi) * gate * fma(gate * gate, 0.044715, 1.0))
                )
            store_part(
                at(out, row) + i, gate * load_part(at(x, row) + width + i, width - i), width - i
            )


class Gated:
    def __init__(self, launch: Launcher, activation: Activation) -> None:
        self._launch, self._kind = launch, _KINDS[activation]

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2
        out, columns = torch.empty(len(x), width, dtype=torch.float32), -(-width // _WIDTH_PER_TASK)
        self._launch(
            _gate, out, x, width, self._kind, rows=len(x), rows_per_task=4, columns=columns
        )
        return out
