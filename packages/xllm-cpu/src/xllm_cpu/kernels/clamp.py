"""Values held between two bounds."""

import torch
from torch import Tensor

from xllm.backend.ops.clamp import ClampSpec
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, maximum, store_part, where_at_least
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _clamp(task: Task, out: Pointer, x: Pointer, width: int, low: float, high: float) -> None:
    for row in range(task.start, task.stop):
        for i in range(0, width, WIDTH):
            count = width - i
            raised = maximum(low, load_part(at(x, row) + i, count))
            store_part(at(out, row) + i, where_at_least(raised, high, high, raised), count)


def clamp(launch: Launcher, spec: ClampSpec, x: Tensor) -> Tensor:
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=torch.float32)
    launch(_clamp, out, x, width, float(spec.low), float(spec.high), rows=rows, rows_per_task=16)
    return out
