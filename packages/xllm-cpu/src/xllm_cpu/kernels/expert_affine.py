"""A factor and a bias for each expert, on rows that are sorted by expert."""

import torch
from torch import Tensor

from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _expert_affine(
    task: Task,
    out: Pointer,
    x: Pointer,
    counts: Pointer,
    factors: Pointer,
    biases: Pointer,
    experts: int,
    width: int,
) -> None:
    expert = 0
    end = counts[0]
    for row in range(task.start, task.stop):
        while row >= end and expert < experts - 1:
            expert += 1
            end += counts[expert]

        for i in range(0, width, WIDTH):
            count = width - i
            bias = load_part(at(biases, expert) + i, count)
            value = fma(load_part(at(x, row) + i, count), factors[expert], bias)
            store_part(at(out, row) + i, value, count)


def expert_affine(
    launch: Launcher, factors: Tensor, biases: Tensor, x: Tensor, counts: Tensor
) -> Tensor:
    experts, width = biases.shape
    out = torch.empty(x.shape, dtype=torch.float32)
    launch(
        _expert_affine,
        out,
        x,
        counts,
        factors,
        biases,
        experts,
        width,
        rows=len(x),
        rows_per_task=4,
    )
    return out
