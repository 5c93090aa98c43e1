"""Projections on weights packed in panels: plain, for each head, for each expert, and the token table."""

from typing import Any

import torch
from torch import Tensor

from xllm.backend import GatedActivation
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, lane
from xllm_cpu.jit.tiles import product
from xllm_cpu.jit.vectors import load, store
from xllm_cpu.launcher import ALL_ROWS, Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import WeightStore

_PANELS_PER_TASK = 4
_ROWS_PER_TASK = 96


def _pack(arguments: Any, start: int, stop: int, matrix: int, thread: int) -> None:
    packed, weight, panels, outputs, depth = arguments[0]
    panel = at(packed, matrix * panels + start // WIDTH)
    for first in range(0, depth, 64):  # what is being transposed stays in the first cache level
        for row in range(start, stop):
            source, target = at(weight, matrix * outputs + row), panel + lane(panel, row - start)
            for k in range(first, min(first + 64, depth)):
                target[k * WIDTH] = source[k]


@function
def _multiply(
    out: Pointer, x: Pointer, rows: int, packed: Pointer, first: int, panels: int, depth: int, add: bool
) -> None:
    """One task's panels, from `first`."""
    count = min(_PANELS_PER_TASK, panels - first)
    # One row reads its panels side by side and just once; more rows have time to fetch the next task's.
    ahead = at(packed, first) + 16 * WIDTH if rows == 1 else at(packed, first + count)
    product(out + first * WIDTH, x, rows, at(packed, first), count, depth, add, ahead)


@function
def _locate(column: int, panels: int) -> tuple[int, int]:
    """The matrix and the first panel of a column of the grid."""
    matrix, task = divmod(column, (panels + _PANELS_PER_TASK - 1) // _PANELS_PER_TASK)
    return matrix, task * _PANELS_PER_TASK


def _project(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, x, head_stride, packed, panels, depth, bias, biased = arguments[0]
    head, first = _locate(column, panels)
    out, x = at(out, start) + head * panels * WIDTH, at(x, start) + head * head_stride
    if biased:
        for row in range(stop - start):
            for i in range(first * WIDTH, min(first + _PANELS_PER_TASK, panels) * WIDTH, WIDTH):
                store(at(out, row) + i, load(bias + i))
    _multiply(out, x, stop - start, at(packed, head * panels), first, panels, depth, biased != 0)


def _project_experts(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    """The grid counts only the experts that have rows, so the others' weights are never read."""
    out, x, counts, experts, packed, panels, depth = arguments[0]
    skip, first = _locate(column, panels)
    for expert in range(experts):
        if counts[expert] and skip == 0:
            weights = at(packed, expert * panels)
            _multiply(at(out, start), at(x, start), counts[expert], weights, first, panels, depth, False)
            return
        start, skip = start + counts[expert], skip - (counts[expert] > 0)


def _lookup(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, tokens, packed, depth = arguments[0]
    for row in range(start, stop):
        source, target = at(packed, tokens[row] // WIDTH) + lane(packed, tokens[row] % WIDTH), at(out, row)
        for k in range(depth):
            target[k] = source[k * WIDTH]


class _Packed:
    """One matrix or a stack. The last panel of each is filled up with zeros, and results leave those columns out."""

    def __init__(self, launch: Launcher, weights: WeightStore, weight: Tensor) -> None:
        self._launch, (self._matrices, self._outputs, self._depth) = launch, (1, *weight.shape)[-3:]
        self._panels = -(-self._outputs // WIDTH)
        self._tasks = -(-self._panels // _PANELS_PER_TASK)
        self._packed = weights.take((self._matrices * self._panels, self._depth, WIDTH), weight.dtype)
        arguments = self._packed, weight.contiguous().view(-1, self._depth), self._panels, self._outputs, self._depth
        launch(_pack, *arguments, rows=self._outputs, rows_per_task=WIDTH, columns=self._matrices)


class Projection(_Packed):
    """Of `[rows, inputs]`, or with a stack of weights of `[rows, heads, inputs]`."""

    def __init__(self, launch: Launcher, weights: WeightStore, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(launch, weights, weight)
        self._biased = bias is not None
        self._bias = torch.zeros(self._panels * WIDTH if self._biased else 1, dtype=torch.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(*x.shape[:-1], self._panels * WIDTH, dtype=torch.float32)
        arguments = out, x, x.stride(1), self._packed, self._panels, self._depth, self._bias, self._biased
        self._launch(
            _project, *arguments, rows=len(x), rows_per_task=_ROWS_PER_TASK, columns=self._matrices * self._tasks
        )
        return out[..., : self._outputs]

    def lookup(self, tokens: Tensor) -> Tensor:
        out = torch.empty(len(tokens), self._depth, dtype=torch.float32)
        self._launch(_lookup, out, tokens, self._packed, self._depth, rows=len(tokens))
        return out


class Experts(_Packed):
    def __init__(
        self, launch: Launcher, weights: WeightStore, weight: Tensor, activation: GatedActivation | None
    ) -> None:
        super().__init__(launch, weights, weight)
        self._activation = activation

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out, busy = torch.empty(len(x), self._panels * WIDTH, dtype=torch.float32), min(self._matrices, len(x))
        arguments = out, x, counts, self._matrices, self._packed, self._panels, self._depth
        self._launch(_project_experts, *arguments, rows=len(x), rows_per_task=ALL_ROWS, columns=busy * self._tasks)
        out = out[:, : self._outputs]
        return self._activation(out) if self._activation else out
