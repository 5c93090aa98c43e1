"""Projections on weights packed in panels: plain, for each head, for each expert, and the token table."""

from typing import Any

import torch
from torch import Tensor

from xllm.backend import GatedActivation, Quantized
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, every
from xllm_cpu.jit.tiles import SIDE_BY_SIDE_ROWS, STREAMS, product
from xllm_cpu.jit.vectors import load, store
from xllm_cpu.kernels.packing import Panels
from xllm_cpu.kernels.rounding import round_rows
from xllm_cpu.launcher import ALL_ROWS, Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import WeightStore

_LEAD = 16 * WIDTH
_ROWS_PER_TASK = 96


@function
def _multiply(
    out: Pointer, x: Pointer, rows: int, packed: Pointer, task: int, shape: Any, add: bool
) -> None:
    """A task has a panel from each part of the matrix, so that a thread's tasks read on where the last left off."""
    panels, tasks, depth, group = shape
    w, count = every(at(packed, task), tasks), (panels - task + tasks - 1) // tasks
    # Few rows read their panels side by side and just once; more have time to fetch the next task's.
    ahead = w + _LEAD if rows <= SIDE_BY_SIDE_ROWS else every(at(packed, task + 1), tasks)
    product(out + task * WIDTH, x, rows, w, (count, tasks * WIDTH, depth, group), add, ahead)


def _project(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, x, head_stride, bias, biased, packed = arguments[0][:6]
    panels, tasks, _, _ = shape = arguments[0][6:]
    head, task = divmod(column, tasks)
    out, x = at(out, start) + head * panels * WIDTH, at(x, start) + head * head_stride
    if biased:
        for row in range(stop - start):
            for i in range(task * WIDTH, panels * WIDTH, tasks * WIDTH):
                store(at(out, row) + i, load(bias + i))
    _multiply(out, x, stop - start, at(packed, head * panels), task, shape, biased != 0)


def _project_experts(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    """The grid counts only the experts that have rows, so the others' weights are never read."""
    out, x, counts, experts, packed = arguments[0][:5]
    panels, tasks, _, _ = shape = arguments[0][5:]
    skip, task = divmod(column, tasks)
    for expert in range(experts):
        if counts[expert] and skip == 0:
            weights = at(packed, expert * panels)
            _multiply(at(out, start), at(x, start), counts[expert], weights, task, shape, False)
            return
        start, skip = start + counts[expert], skip - (counts[expert] > 0)


def _reorder(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, x, order, width = arguments[0]
    for row in range(start, stop):
        for i in range(width):
            at(out, row)[i] = at(x, row)[order[i]]


class _Product:
    def __init__(self, launch: Launcher, weights: WeightStore, weight: Tensor | Quantized) -> None:
        self._launch, self._panels = launch, (panels := Panels(launch, weights, weight))
        self._order = weight.order if isinstance(weight, Quantized) else None
        self._width, self._tasks = panels.count * WIDTH, -(-panels.count // STREAMS)
        self._weights = panels.packed, panels.count, self._tasks, panels.depth, panels.group

    def _prepared(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._panels.inputs:
            raise ValueError(
                f"rows of {x.shape[-1]} cannot go through a projection of {self._panels.inputs} inputs"
            )
        if self._order is not None:
            given, x = x, torch.empty(x.shape, dtype=torch.float32)
            self._launch(_reorder, x, given, self._order, x.shape[1], rows=len(x))
        return round_rows(self._launch, x, self._panels.group) if self._panels.group else x


class Projection(_Product):
    """Of `[rows, inputs]`, or with a stack of weights of `[rows, heads, inputs]`."""

    def __init__(
        self,
        launch: Launcher,
        weights: WeightStore,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
    ) -> None:
        super().__init__(launch, weights, weight)
        self._biased = bias is not None
        self._bias = torch.zeros(self._width if self._biased else 1, dtype=torch.float32)
        if bias is not None:
            self._bias[: len(bias)] = bias

    def __call__(self, x: Tensor) -> Tensor:
        out, x = torch.empty(*x.shape[:-1], self._width, dtype=torch.float32), self._prepared(x)
        arguments, columns = (
            (out, x, x.stride(1), self._bias, self._biased),
            self._panels.matrices * self._tasks,
        )
        self._launch(
            _project,
            *arguments,
            *self._weights,
            rows=len(x),
            rows_per_task=_ROWS_PER_TASK,
            columns=columns,
        )
        return out if self._width == self._panels.outputs else out[..., : self._panels.outputs]

    def lookup(self, tokens: Tensor, first: int = 0) -> Tensor:
        """The table starts at token `first`. Tokens that it lacks get zeros."""
        return self._panels.rows(tokens, first)


class Experts(_Product):
    def __init__(
        self,
        launch: Launcher,
        weights: WeightStore,
        weight: Tensor | Quantized,
        activation: GatedActivation | None,
    ) -> None:
        super().__init__(launch, weights, weight)
        self._activation = activation

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out, experts = torch.empty(len(x), self._width, dtype=torch.float32), self._panels.matrices
        arguments, columns = (
            (out, x := self._prepared(x), counts, experts),
            min(experts, len(x)) * self._tasks,
        )
        self._launch(
            _project_experts,
            *arguments,
            *self._weights,
            rows=len(x),
            rows_per_task=ALL_ROWS,
            columns=columns,
        )
        out = out[:, : self._panels.outputs]
        return self._activation(out) if self._activation else out
