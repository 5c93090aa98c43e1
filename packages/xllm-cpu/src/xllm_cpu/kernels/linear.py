"""Projections and the token table, on weights packed in panels."""

from typing import Any

import torch
from torch import Tensor

from xllm_cpu.jit.pointers import at, lane
from xllm_cpu.jit.tiles import product
from xllm_cpu.jit.vectors import load, store
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import WeightStore

_PANELS_PER_TASK = 4
_ROWS_PER_TASK = 96


def _pack(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    packed, weight, depth = arguments[0]
    panel = at(packed, start // WIDTH)
    for first in range(0, depth, 64):  # what is being transposed stays in the first cache level
        for row in range(start, stop):
            source, target = at(weight, row), panel + lane(panel, row - start)
            for k in range(first, min(first + 64, depth)):
                target[k * WIDTH] = source[k]


def _project(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, x, packed, panels, depth, bias, biased = arguments[0]
    first = column * _PANELS_PER_TASK
    count, out = min(_PANELS_PER_TASK, panels - first), at(out, start) + first * WIDTH
    if biased:
        for row in range(stop - start):
            for i in range(0, count * WIDTH, WIDTH):
                store(at(out, row) + i, load(bias + first * WIDTH + i))
    # One row reads its panels side by side and just once; more rows have time to fetch the next task's.
    ahead = at(packed, first) + 16 * WIDTH if stop - start == 1 else at(packed, first + count)
    product(out, at(x, start), stop - start, at(packed, first), count, depth, biased != 0, ahead)


def _lookup(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, tokens, packed, depth = arguments[0]
    for row in range(start, stop):
        source, target = at(packed, tokens[row] // WIDTH) + lane(packed, tokens[row] % WIDTH), at(out, row)
        for k in range(depth):
            target[k] = source[k * WIDTH]


class Projection:
    """The last panel is filled up with zeros, and outputs are views that leave those columns out."""

    def __init__(self, launch: Launcher, weights: WeightStore, weight: Tensor, bias: Tensor | None) -> None:
        self._launch, self._biased = launch, bias is not None
        self._outputs, self._depth = weight.shape
        self._panels = -(-self._outputs // WIDTH)
        self._packed = weights.take((self._panels, self._depth, WIDTH), weight.dtype)
        launch(_pack, self._packed, weight.contiguous(), self._depth, rows=self._outputs, rows_per_task=WIDTH)
        self._bias = torch.zeros(self._panels * WIDTH if self._biased else 1, dtype=torch.float32)
        if bias is not None:
            self._bias[: self._outputs] = bias

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), self._panels * WIDTH, dtype=torch.float32)
        arguments = out, x, self._packed, self._panels, self._depth, self._bias, self._biased
        columns = -(-self._panels // _PANELS_PER_TASK)
        self._launch(_project, *arguments, rows=len(x), rows_per_task=_ROWS_PER_TASK, columns=columns)
        return out[:, : self._outputs]

    def lookup(self, tokens: Tensor) -> Tensor:
        out = torch.empty(len(tokens), self._depth, dtype=torch.float32)
        self._launch(_lookup, out, tokens, self._packed, self._depth, rows=len(tokens))
        return out
