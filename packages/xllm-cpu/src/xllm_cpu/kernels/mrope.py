"""Multimodal RoPE (M-RoPE): each frequency follows one of a token's three positions."""

import torch
from torch import Tensor

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, where_at_least
from xllm_cpu.kernels.rope import rotate_pairs
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


@function
def _gather(table: Pointer, positions: Pointer, axes: Vector, count: int) -> Vector:
    """For each lane, its entry in the table's row for the position on its axis."""
    of_time = load_part(at(table, at(positions, 0)[0]), count)
    of_row = load_part(at(table, at(positions, 1)[0]), count)
    of_column = load_part(at(table, at(positions, 2)[0]), count)
    return where_at_least(axes, 2.0, of_column, where_at_least(axes, 1.0, of_row, of_time))


def _rotate(
    task: Task,
    q: Pointer,
    q_width: int,
    k: Pointer,
    k_width: int,
    positions: Pointer,
    position_stride: int,
    table: Pointer,
    axes: Pointer,
    half: int,
) -> None:
    for row in range(task.start, task.stop):
        own_positions = positions + row * position_stride
        for i in range(0, half, WIDTH):
            count = half - i
            lane_axes = load_part(axes + i, count)
            cos = _gather(table + i, own_positions, lane_axes, count)
            sin = _gather(table + half + i, own_positions, lane_axes, count)

            for head in range(0, q_width, 2 * half):
                rotate_pairs(at(q, row) + head + i, half, cos, sin, count)
            for head in range(0, k_width, 2 * half):
                rotate_pairs(at(k, row) + head + i, half, cos, sin, count)


class MultimodalRotary:
    """M-RoPE in place. A token whose positions are equal gets the bits of plain RoPE."""

    def __init__(self, launch: Launcher, axes: tuple[int, ...], table: Tensor) -> None:
        self._launch = launch
        self._axes = torch.tensor(axes, dtype=torch.float32)
        self._table = table

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        self._launch(
            _rotate,
            q,
            q.shape[1],
            k,
            k.shape[1],
            positions[:, :1],  # a pointer has the stride between axes only
            positions.stride(1),
            self._table,
            self._axes,
            len(self._axes),
            rows=len(q),
            rows_per_task=4,
        )
        return q, k
