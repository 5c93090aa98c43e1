"""The rotary position embedding (RoPE)."""

from torch import Tensor

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


@function
def rotate_pairs(low: Pointer, half: int, cos: Vector, sin: Vector, count: int) -> None:
    """Rotate the channels from `low` on with those that lie `half` further."""
    high = low + half
    first = load_part(low, count)
    second = load_part(high, count)
    store_part(low, first * cos - second * sin, count)
    store_part(high, second * cos + first * sin, count)


@function
def _rotate_heads(x: Pointer, width: int, angles: Pointer, head_size: int) -> None:
    half = head_size // 2
    for head in range(0, width, head_size):
        for i in range(0, half, WIDTH):
            count = half - i
            cos = load_part(angles + i, count)
            sin = load_part(angles + half + i, count)
            rotate_pairs(x + head + i, half, cos, sin, count)


def _rotate(
    task: Task,
    q: Pointer,
    q_width: int,
    k: Pointer,
    k_width: int,
    positions: Pointer,
    table: Pointer,
    head_size: int,
) -> None:
    for row in range(task.start, task.stop):
        angles = at(table, positions[row])
        _rotate_heads(at(q, row), q_width, angles, head_size)
        _rotate_heads(at(k, row), k_width, angles, head_size)


class Rotary:
    """RoPE in place, from a table of each position's cosines and then its sines."""

    def __init__(self, launch: Launcher, table: Tensor) -> None:
        self._launch = launch
        self._table = table

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        self._launch(
            _rotate,
            q,
            q.shape[1],
            k,
            k.shape[1],
            positions,
            self._table,
            self._table.shape[1],
            rows=len(q),
            rows_per_task=4,
        )
        return q, k
