"""The rotary embedding, in place."""

from typing import Any

from torch import Tensor

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH


@function
def _rotate_heads(x: Pointer, width: int, angles: Pointer, half: int) -> None:
    for head in range(0, width, 2 * half):
        for i in range(0, half, WIDTH):
            low, high, count = x + head + i, x + head + half + i, half - i
            cos, sin = load_part(angles + i, count), load_part(angles + half + i, count)
            first, second = load_part(low, count), load_part(high, count)
            store_part(low, first * cos - second * sin, count)
            store_part(high, second * cos + first * sin, count)


def _rotate(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    q, q_width, k, k_width, positions, table, half = arguments[0]
    for row in range(start, stop):
        _rotate_heads(at(q, row), q_width, at(table, positions[row]), half)
        _rotate_heads(at(k, row), k_width, at(table, positions[row]), half)


class Rotary:
    def __init__(self, launch: Launcher, table: Tensor) -> None:
        self._launch, self._table = launch, table

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        arguments = q, q.shape[1], k, k.shape[1], positions, self._table, self._table.shape[1] // 2
        self._launch(_rotate, *arguments, rows=len(q), rows_per_task=4)
        return q, k
