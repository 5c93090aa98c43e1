"""The torch ops that models may use between kernels, as a kernel, so that a tape can hold them.

Each rounds as torch does, so a captured step has the same bits as an eager one.
"""

from typing import Any

from torch import Tensor

from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH


def _scale_add(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, out_step, x, x_step, y, y_step, add, parts, width, scale = arguments[0]
    for row in range(start, stop):
        for part in range(parts):
            for i in range(0, width, WIDTH):
                value = load_part(at(x, row) + part * x_step + i, width - i) * scale
                if add:
                    value = value + load_part(at(y, row) + part * y_step + i, width - i)
                store_part(at(out, row) + part * out_step + i, value, width - i)


def scale_add(
    launch: Launcher, out: Tensor, x: Tensor, scale: float = 1.0, y: Tensor | None = None
) -> Tensor:
    """`out = x * scale + y`, for one shape: `[rows, width]` or `[rows, parts, width]`."""
    operands = [
        each for tensor in (out, x, x if y is None else y) for each in (tensor, tensor.stride(1))
    ]
    parts = x.shape[1] if x.ndim == 3 else 1
    launch(
        _scale_add,
        *operands,
        y is not None,
        parts,
        x.shape[-1],
        float(scale),
        rows=len(x),
        rows_per_task=4,
    )
    return out
