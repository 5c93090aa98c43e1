"""Attention temperature tuning: queries grow with their position."""

import math

import torch
from torch import Tensor

from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _query_temperature(
    task: Task,
    out: Pointer,
    q: Pointer,
    positions: Pointer,
    width: int,
    gain: float,
    period: int,
    offset: int,
) -> None:
    for row in range(task.start, task.stop):
        periods = (positions[row] + offset) // period
        factor = 1.0 + gain * math.log(1.0 + periods)
        for i in range(0, width, WIDTH):
            count = width - i
            store_part(at(out, row) + i, load_part(at(q, row) + i, count) * factor, count)


def query_temperature(
    launch: Launcher, spec: QueryTemperatureSpec, q: Tensor, positions: Tensor
) -> Tensor:
    out = torch.empty(q.shape, dtype=torch.float32)
    launch(
        _query_temperature,
        out,
        q,
        positions,
        q.shape[1],
        float(spec.gain),
        spec.period,
        spec.offset,
        rows=len(q),
        rows_per_task=4,
    )
    return out
