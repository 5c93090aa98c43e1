"""LayerNorm, fused with the residual sum."""

import math

import torch
from torch import Tensor

from xllm_cpu.jit.compiler import inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, splat, store_part, sum_of
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


@inlined
def _add_and_average(total: Pointer, x: Pointer, add_x: int, width: int) -> float:
    sums = splat(0.0)
    for i in range(0, width, WIDTH):
        count = width - i
        value = load_part(total + i, count)
        if add_x:
            value = value + load_part(x + i, count)
            store_part(total + i, value, count)
        sums = sums + value
    return float(sum_of(sums) / width)


@inlined
def _center(out: Pointer, total: Pointer, mean: float, width: int) -> float:
    """Subtract the mean, and return the variance."""
    squares = splat(0.0)
    for i in range(0, width, WIDTH):
        count = width - i
        store_part(out + i, load_part(total + i, count) - mean, count)
        centered = load_part(out + i, count)  # with zeros past the end
        squares = fma(centered, centered, squares)
    return float(sum_of(squares) / width)


def _layer_norm(
    task: Task,
    out: Pointer,
    total: Pointer,
    x: Pointer,
    add_x: int,
    weight: Pointer,
    bias: Pointer,
    width: int,
    eps: float,
) -> None:
    for row in range(task.start, task.stop):
        result = at(out, row)
        mean = _add_and_average(at(total, row), at(x, row), add_x, width)
        variance = _center(result, at(total, row), mean, width)

        inverse_deviation = 1.0 / math.sqrt(variance + eps)
        for i in range(0, width, WIDTH):
            count = width - i
            normed = load_part(result + i, count) * inverse_deviation
            scaled = fma(normed, load_part(weight + i, count), load_part(bias + i, count))
            store_part(result + i, scaled, count)


class LayerNorm:
    """The LayerNorm of `x + residual`. The sum is written over the residual."""

    def __init__(self, launch: Launcher, eps: float, weight: Tensor, bias: Tensor | None) -> None:
        self._launch = launch
        self._eps = float(eps)
        self._weight = weight.to(torch.float32, copy=True)
        self._bias = torch.zeros_like(self._weight)
        if bias is not None:
            self._bias.copy_(bias)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out = torch.empty(x.shape, dtype=torch.float32)
        total = x if residual is None else residual
        self._launch(
            _layer_norm,
            out,
            total,
            x,
            residual is not None,
            self._weight,
            self._bias,
            x.shape[1],
            self._eps,
            rows=len(x),
            rows_per_task=16,
        )
        return out, total
