"""RMSNorm, fused with the residual sum."""

import math
from typing import Any

import torch
from torch import Tensor

from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, splat, store_part, sum_of
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH


def _norm(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, total, x, add, weight, width, eps = arguments[0]
    for row in range(start, stop):
        sums, squares = at(total, row), splat(0.0)
        for i in range(0, width, WIDTH):
            value = load_part(sums + i, width - i)
            if add:
                value = value + load_part(at(x, row) + i, width - i)
                store_part(sums + i, value, width - i)
            squares = fma(value, value, squares)
        scale = 1.0 / math.sqrt(sum_of(squares) / width + eps)
        for i in range(0, width, WIDTH):
            normed = load_part(sums + i, width - i) * scale
            store_part(at(out, row) + i, normed * load_part(weight + i, width - i), width - i)


class RmsNorm:
    def __init__(self, launch: Launcher, weight: Tensor, eps: float) -> None:
        self._launch, self._weight, self._eps = (
            launch,
            weight.to(torch.float32, copy=True),
            float(eps),
        )

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        out, total = torch.empty(x.shape, dtype=torch.float32), x if residual is None else residual
        arguments = out, total, x, residual is not None, self._weight, x.shape[1], self._eps
        self._launch(_norm, *arguments, rows=len(x), rows_per_task=4)
        return out, total
