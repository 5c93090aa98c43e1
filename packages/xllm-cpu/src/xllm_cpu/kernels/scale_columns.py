"""A factor for each column of the activations."""

import torch
from torch import Tensor

from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _scale(task: Task, out: Pointer, x: Pointer, factors: Pointer, width: int) -> None:
    for row in range(task.start, task.stop):
        for i in range(0, width, WIDTH):
            count = width - i
            scaled = load_part(at(x, row) + i, count) * load_part(factors + i, count)
            store_part(at(out, row) + i, scaled, count)


def scale_columns(launch: Launcher, factors: Tensor, x: Tensor) -> Tensor:
    out = torch.empty(x.shape, dtype=torch.float32)
    launch(_scale, out, x, factors, x.shape[1], rows=len(x), rows_per_task=4)
    return out
