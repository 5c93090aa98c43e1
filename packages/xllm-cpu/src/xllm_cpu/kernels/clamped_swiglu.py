"""gpt-oss's SwiGLU, whose inputs are clamped."""

import torch
from torch import Tensor

from xllm.backend.ops.clamped_swiglu import ClampedSwigluSpec
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, load_part, maximum, store_part, where_at_least
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _clamped_swiglu(
    task: Task, out: Pointer, x: Pointer, width: int, alpha: float, limit: float
) -> None:
    for row in range(task.start, task.stop):
        gates = at(x, row)
        ups = gates + width
        for i in range(0, width, WIDTH):
            count = width - i
            gate = load_part(gates + i, count)
            gate = where_at_least(gate, limit, limit, gate)
            up = maximum(-limit, load_part(ups + i, count))
            up = where_at_least(up, limit, limit, up)

            activated = gate / (1.0 + exp(-alpha * gate))
            store_part(at(out, row) + i, activated * (up + 1.0), count)


def clamped_swiglu(launch: Launcher, spec: ClampedSwigluSpec, x: Tensor) -> Tensor:
    width = x.shape[1] // 2
    out = torch.empty(len(x), width, dtype=torch.float32)
    alpha = float(spec.alpha)
    limit = float(spec.limit)
    launch(_clamped_swiglu, out, x, width, alpha, limit, rows=len(x), rows_per_task=2)
    return out
