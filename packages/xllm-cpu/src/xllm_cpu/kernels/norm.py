"""RMSNorm, fused with the residual sum."""

import math

import torch
from torch import Tensor

from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, splat, store_part, sum_of
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _norm(
    task: Task,
    out: Pointer,
    total: Pointer,
    x: Pointer,
    add_x: int,
    weight: Pointer,
    width: int,
    eps: float,
) -> None:
    for row in range(task.start, task.stop):
        values = at(total, row)
        squares = splat(0.0)
        for i in range(0, width, WIDTH):
            count = width - i
            value = load_part(values + i, count)
            if add_x:
                value = value + load_part(at(x, row) + i, count)
                store_part(values + i, value, count)
            squares = fma(value, value, squares)

        inverse_rms = 1.0 / math.sqrt(sum_of(squares) / width + eps)
        for i in range(0, width, WIDTH):
            count = width - i
            normed = load_part(values + i, count) * inverse_rms
            store_part(at(out, row) + i, normed * load_part(weight + i, count), count)


class RmsNorm:
    """The norm of `x + residual`. The sum is written over the residual."""

    def __init__(self, launch: Launcher, weight: Tensor, eps: float) -> None:
        self._launch = launch
        self._weight = weight.to(torch.float32, copy=True)
        self._eps = float(eps)

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out = torch.empty(x.shape, dtype=torch.float32)
        total = x if residual is None else residual
        self._launch(
            _norm,
            out,
            total,
            x,
            residual is not None,
            self._weight,
            x.shape[1],
            self._eps,
            rows=len(x),
            rows_per_task=4,
        )
        return out, total
