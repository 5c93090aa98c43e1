"""A choice between two tensors, row by row."""

import torch
from torch import Tensor

from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _select(
    task: Task, out: Pointer, mask: Pointer, chosen: Pointer, other: Pointer, width: int
) -> None:
    for row in range(task.start, task.stop):
        source = at(chosen, row) if at(mask, row)[0] else at(other, row)
        for i in range(0, width, WIDTH):
            count = width - i
            store_part(at(out, row) + i, load_part(source + i, count), count)


def select_rows(launch: Launcher, mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    rows, width = other.shape
    out = torch.empty(rows, width, dtype=torch.float32)
    launch(_select, out, mask, chosen, other, width, rows=rows, rows_per_task=4)
    return out
