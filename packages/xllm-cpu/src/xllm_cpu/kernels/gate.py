"""The product of two activations, one of them through a function."""

import torch
from torch import Tensor

from xllm.backend import ceil_div
from xllm.backend.ops.gate import GateFunction
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import exp, load_part, maximum, splat, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_IDENTITY, _SIGMOID, _SILU, _RELU = range(4)
_KINDS: dict[GateFunction, int] = {
    "identity": _IDENTITY,
    "sigmoid": _SIGMOID,
    "silu": _SILU,
    "relu": _RELU,
}
_CHANNELS_PER_TASK = 4096


def _multiply(
    task: Task, out: Pointer, gates: Pointer, x: Pointer, width: int, one_gate: int, kind: int
) -> None:
    first = task.column * _CHANNELS_PER_TASK
    end = min(first + _CHANNELS_PER_TASK, width)

    for row in range(task.start, task.stop):
        for i in range(first, end, WIDTH):
            count = width - i
            gate = splat(at(gates, row)[0]) if one_gate else load_part(at(gates, row) + i, count)
            if kind == _SIGMOID:
                gate = 1.0 / (1.0 + exp(0.0 - gate))
            elif kind == _SILU:
                gate = gate / (1.0 + exp(0.0 - gate))
            elif kind == _RELU:
                gate = maximum(0.0, gate)
            store_part(at(out, row) + i, gate * load_part(at(x, row) + i, count), count)


def gate(launch: Launcher, function: GateFunction, gates: Tensor, x: Tensor) -> Tensor:
    rows, width = x.shape
    out = torch.empty(rows, width, dtype=torch.float32)
    launch(
        _multiply,
        out,
        gates,
        x,
        width,
        gates.shape[1] == 1,
        _KINDS[function],
        rows=rows,
        rows_per_task=4,
        columns=ceil_div(width, _CHANNELS_PER_TASK),
    )
    return out
