"""Quantizing matrices as they load. `Quantizer` defines the rounding."""

from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor
from torch.nn import functional

from xllm.backend import Quantized, ceil_div
from xllm.backend.ops.quantize import LEAST_SCALE, SCALE_MASK, QuantizerSpec
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import (
    FLOATS,
    I8,
    I16,
    I64,
    INTS,
    VECTOR,
    Address,
    Builder,
    Pointer,
    Value,
    primitive,
)
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import ROUNDER, fma, load, max_of, maximum, splat, store, sum_of
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_ROWS_PER_TASK = 64


class _Codes(NamedTuple):
    """The arrays of a `Quantized`."""

    codes: Pointer
    scales: Pointer
    zeros: Pointer


class _Columns(NamedTuple):
    """A number for each column."""

    multipliers: Pointer
    importance: Pointer


class _Format(NamedTuple):
    """What a `QuantizerSpec` says of a group."""

    group_size: int
    top_code: float
    range_share: float


class _Scratch(NamedTuple):
    """Each thread's room for a row's values, and for the steps in one unit of each group."""

    values: Pointer
    steps_per_unit: Pointer


@primitive(VECTOR)
def _load_in_order(builder: Builder, source: Address) -> Value:
    """`load` for a vector that is not packed."""
    if source.element != "bfloat16":
        return load(builder, source)
    halves = builder.load(source.of(I64(0), ir.VectorType(I16, WIDTH)), align=2)
    return builder.bitcast(builder.shl(builder.zext(halves, INTS), INTS(16)), FLOATS)


@primitive(types.void)
def _store_bytes(builder: Builder, target: Address, x: Value) -> None:
    """Store whole numbers from 0 to 255."""
    codes = builder.trunc(builder.fptosi(x, INTS), ir.VectorType(I8, WIDTH))
    builder.store(codes, target.of(I64(0), codes.type), align=1)


def _sum_squares(task: Task, sums: Pointer, weight: Pointer, inputs: int) -> None:
    totals = at(sums, task.start // _ROWS_PER_TASK)
    for row in range(task.start, task.stop):
        for i in range(0, inputs, WIDTH):
            values = _load_in_order(at(weight, row) + i)
            store(totals + i, fma(values, values, load(totals + i)))


@function
def _span_group(values: Pointer, form: _Format) -> tuple[np.float32, np.float32]:
    """A group's zero point, and how many of its steps make one unit."""
    highs = splat(0.0)
    lows = splat(0.0)  # negated
    for i in range(0, form.group_size, WIDTH):
        highs = maximum(load(values + i), highs)
        lows = maximum(0.0 - load(values + i), lows)

    low = max_of(lows)
    per_unit = np.float32(form.top_code) / max(max_of(highs) + low, np.float32(LEAST_SCALE))
    return np.rint(low * per_unit), per_unit / np.float32(form.range_share)


@function
def _round_group(
    codes: Pointer,
    values: Pointer,
    importance: Pointer,
    zero: float,
    steps_per_unit: float,
    form: _Format,
) -> np.float32:
    """Store a group's codes, and return the scale that fits them best."""
    products = splat(0.0)
    squares = splat(0.0)
    for i in range(0, form.group_size, WIDTH):
        value = load(values + i)
        steps = (value * steps_per_unit + ROUNDER) - ROUNDER
        steps = maximum(steps, -zero)
        steps = 0.0 - maximum(0.0 - steps, zero - form.top_code)
        _store_bytes(codes + i, steps + zero)

        weighted = steps * load(importance + i)
        products = fma(weighted, value, products)
        squares = fma(weighted, steps, squares)

    least = np.float32(LEAST_SCALE)
    scale = max(sum_of(products) / max(sum_of(squares), least), least)
    return np.int32(np.float32(scale).view(np.int32) & SCALE_MASK).view(np.float32)


def _quantize(
    task: Task,
    out: _Codes,
    weight: Pointer,
    inputs: int,
    columns: _Columns,
    form: _Format,
    scratch: _Scratch,
) -> None:
    values = at(scratch.values, task.thread)
    steps_per_unit = at(scratch.steps_per_unit, task.thread)
    groups = inputs // form.group_size

    # Each stage has its own loop, so that the processor overlaps the divisions of several groups.
    for row in range(task.start, task.stop):
        for i in range(0, inputs, WIDTH):
            store(values + i, _load_in_order(at(weight, row) + i) * load(columns.multipliers + i))

        zeros = at(out.zeros, row)
        for group in range(groups):
            zero, steps_per_unit[group] = _span_group(values + group * form.group_size, form)
            zeros[group] = zero

        for group in range(groups):
            first = group * form.group_size
            at(out.scales, row)[group] = _round_group(
                at(out.codes, row) + first,
                values + first,
                columns.importance + first,
                zeros[group],
                steps_per_unit[group],
                form,
            )


class KernelQuantizer:
    """The `Quantizer`. Its results do not depend on the number of threads."""

    def __init__(self, launch: Launcher, spec: QuantizerSpec) -> None:
        self._launch = launch
        self._spec = spec

    def column_squares(self, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        weight = self._padded(weight)
        width = weight.shape[1]

        sums = np.zeros((ceil_div(outputs, _ROWS_PER_TASK), width), np.float32)
        self._launch(_sum_squares, sums, weight, width, rows=outputs, rows_per_task=_ROWS_PER_TASK)
        return torch.from_numpy(sums.sum(0)[:inputs])

    def __call__(self, weight: Tensor, multipliers: Tensor, importance: Tensor) -> Quantized:
        spec = self._spec
        outputs, inputs = weight.shape
        weight = self._padded(weight)
        width = weight.shape[1]

        groups = width // spec.group
        out = _Codes(
            codes=torch.empty(outputs, width, dtype=torch.uint8),
            scales=torch.empty(outputs, groups, dtype=torch.float32),
            zeros=torch.empty(outputs, groups, dtype=torch.float32),
        )
        self._launch(
            _quantize,
            out,
            weight,
            width,
            _Columns(self._padded(multipliers), self._padded(importance)),
            _Format(spec.group, float(spec.top_code), spec.range_share),
            _Scratch(*torch.empty(2, self._launch.threads, width, dtype=torch.float32)),
            rows=outputs,
            rows_per_task=_ROWS_PER_TASK,
        )
        return Quantized(
            kind=spec.kind,
            codes=out.codes[:, :inputs],
            scales=out.scales,
            # Not by torch, whose threads would go on spinning beside the pool's.
            zeros=torch.from_numpy(out.zeros.numpy().astype(np.uint8)),
            group=spec.group,
        )

    def _padded(self, values: Tensor) -> Tensor:
        """With rows of whole groups."""
        padding = -values.shape[-1] % self._spec.group
        return functional.pad(values, (0, padding)) if padding else values.contiguous()
