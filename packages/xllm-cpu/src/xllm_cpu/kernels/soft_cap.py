"""The soft cap on logits."""

import torch
from torch import Tensor

from xllm.backend import ceil_div
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, load_part, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_LOGITS_PER_TASK = 8192


def _cap(task: Task, out: Pointer, x: Pointer, width: int, cap: float) -> None:
    first = task.column * _LOGITS_PER_TASK
    end = min(first + _LOGITS_PER_TASK, width)

    for row in range(task.start, task.stop):
        for i in range(first, end, WIDTH):
            count = width - i
            exponential = exp(load_part(at(x, row) + i, count) * (2.0 / cap))
            tanh = (exponential - 1.0) / (exponential + 1.0)
            store_part(at(out, row) + i, tanh * cap, count)


def soft_cap(launch: Launcher, cap: float, x: Tensor) -> Tensor:
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=torch.float32)
    launch(_cap, out, x, width, float(cap), rows=rows, columns=ceil_div(width, _LOGITS_PER_TASK))
    return out
