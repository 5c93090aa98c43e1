"""The torch ops that models may use between kernels, as a kernel, so that a tape can hold them.

Each rounds as torch does, so a captured step has the same bits as an eager one.
"""

from torch import Tensor

from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.kernels.heads import Heads, by_heads, head_at, head_count
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH


def _scale_add(
    task: Task, out: Heads, x: Heads, scale: float, y: Heads, has_y: int, heads: int, width: int
) -> None:
    for row in range(task.start, task.stop):
        for head in range(heads):
            for i in range(0, width, WIDTH):
                count = width - i
                value = load_part(head_at(x, row, head) + i, count) * scale
                if has_y:
                    value = value + load_part(head_at(y, row, head) + i, count)
                store_part(head_at(out, row, head) + i, value, count)


def scale_add(
    launch: Launcher, out: Tensor, x: Tensor, scale: float = 1.0, y: Tensor | None = None
) -> Tensor:
    """`out = x * scale + y`, all of one shape: `[rows, width]` or `[rows, heads, width]`."""
    launch(
        _scale_add,
        by_heads(out),
        by_heads(x),
        float(scale),
        by_heads(x if y is None else y),
        y is not None,
        head_count(x),
        x.shape[-1],
        rows=len(x),
        rows_per_task=4,
    )
    return out
