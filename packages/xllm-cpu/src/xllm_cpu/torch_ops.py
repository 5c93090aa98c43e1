"""The torch ops that a model may use between kernels, as launches, so that a tape can hold them.

Each rounds as torch does, so a captured step has the same bits as an eager one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from xllm.backend import CaptureError
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.kernels.heads import Heads, by_heads, head_at, head_count
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_aten = torch.ops.aten


def _multiply(task: Task, out: Heads, x: Heads, y: Heads, heads: int, width: int) -> None:
    for row in range(task.start, task.stop):
        for head in range(heads):
            for i in range(0, width, WIDTH):
                count = width - i
                left = load_part(head_at(x, row, head) + i, count)
                right = load_part(head_at(y, row, head) + i, count)
                store_part(head_at(out, row, head) + i, left * right, count)


def _take_rows(task: Task, out: Pointer, table: Pointer, indices: Pointer, width: int) -> None:
    for row in range(task.start, task.stop):
        source = at(table, indices[row])
        for i in range(0, width, WIDTH):
            store_part(at(out, row) + i, load_part(source + i, width - i), width - i)


@frozen
class TorchOps:
    """Launches ops on float32 tensors whose first axis is the rows."""

    launch: Launcher
    allocate: Callable[[Sequence[int]], Tensor]

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The op's result, or `None` if there is no kernel for it."""
        if kwargs.keys() - {"memory_format"}:
            return None

        match func, args:
            case _aten.clone.default, (x,):
                return self._scale(x, 1.0)
            case _aten.neg.default, (x,):
                return self._scale(x, -1.0)
            case _aten.mul.Tensor, (x, float() | int() as factor):
                return self._scale(x, factor)
            case _aten.mul.Tensor, (x, Tensor() as y):
                return self._multiply(*_aten.broadcast_tensors([x, y]))
            case _aten.add.Tensor, (x, Tensor() as y):
                return self._add(*_aten.broadcast_tensors([x, y]))
            case _aten.cat.default, (tensors, axis) if axis in (-1, tensors[0].ndim - 1):
                return self._concatenate(tensors)
            case _aten.index_select.default, (table, 0, indices) if indices.is_contiguous():
                return self._take_rows(table, indices)
        return None

    def _scale(self, x: Tensor, factor: float) -> Tensor:
        out = self.allocate(x.shape)
        scale_add(self.launch, _as_heads(out), _as_heads(x), factor)
        return out

    def _add(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.allocate(x.shape)
        scale_add(self.launch, _as_heads(out), _as_heads(x), y=_as_heads(y))
        return out

    def _multiply(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.allocate(x.shape)
        operands = [by_heads(_as_heads(each)) for each in (out, x, y)]
        heads = head_count(_as_heads(out))
        self.launch(_multiply, *operands, heads, x.shape[-1], rows=len(x), rows_per_task=4)
        return out

    def _concatenate(self, tensors: list[Tensor]) -> Tensor:
        widths = [x.shape[-1] for x in tensors]
        out = self.allocate([*tensors[0].shape[:-1], sum(widths)])
        for target, x in zip(out.split_with_sizes(widths, dim=-1), tensors, strict=True):
            if x.numel():
                scale_add(self.launch, _as_heads(target), _as_heads(x))
        return out

    def _take_rows(self, table: Tensor, indices: Tensor) -> Tensor | None:
        if table.dtype != torch.float32 or not table.is_contiguous():
            return None
        out = self.allocate([len(indices), *table.shape[1:]])
        operands = out.view(len(out), -1), table.view(len(table), -1), indices
        self.launch(_take_rows, *operands, table[0].numel(), rows=len(out), rows_per_task=4)
        return out


def _as_heads(x: Tensor) -> Tensor:
    """`[rows, width]` or `[rows, heads, width]`, without the axes of length 1 between."""
    view = x.squeeze(tuple(range(1, x.ndim - 1)))
    has_contiguous_rows = view.ndim in (2, 3) and (view.stride(-1) == 1 or view.shape[-1] == 1)
    if x.dtype != torch.float32 or not has_contiguous_rows:
        raise CaptureError(
            f"no kernel of the CPU backend takes {x.dtype} with strides {x.stride()}"
        )
    return view
