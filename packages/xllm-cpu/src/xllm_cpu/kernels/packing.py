"""Weights packed into panels, and rows of a token table read back out of them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Quantized
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.integer_tile import ZERO_POINT_MASK, code_bits
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, lane
from xllm_cpu.jit.tiles import UNROLL
from xllm_cpu.kernels.outliers import CENSUS_ROWS, Outliers, count_small_weights, find_outliers
from xllm_cpu.kernels.rounding import round_row, row_words
from xllm_cpu.launcher import Argument, Kernel, Launcher, Tagged, Task
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH
from xllm_cpu.memory import WeightStore

_LONGEST_GROUP = 256
_MOST_OUTLIERS = 1 / 32  # of a matrix's inputs; with more, the float tile is the faster way
_TRANSPOSE_BLOCK = 64  # so that what is being transposed stays in the L1 cache


class _Codes(NamedTuple):
    """One quantized matrix, as `Quantized` has it."""

    codes: Pointer
    scales: Pointer
    zeros: Pointer
    group_size: int


class _Scratch(NamedTuple):
    """Room for each thread: a row of weights as floats, and a panel's rows as integers."""

    floats: Pointer
    rounded: Pointer


@function
def _transpose(panel: Pointer, source: Pointer, rows: int, depth: int) -> None:
    for first in range(0, depth, _TRANSPOSE_BLOCK):
        for row in range(rows):
            values = at(source, row)
            column = panel + lane(panel, row)
            for k in range(first, min(first + _TRANSPOSE_BLOCK, depth)):
                column[k * WIDTH] = values[k]


def _pack_floats(task: Task, panels: Pointer, weight: Pointer, inputs: int) -> None:
    for first in range(task.start, task.stop, WIDTH):
        rows = min(WIDTH, task.stop - first)
        _transpose(at(panels, first // WIDTH), at(weight, first), rows, inputs)


def _pack_rounded(
    task: Task,
    panels: Pointer,
    census: Pointer,
    weight: Pointer,
    inputs: int,
    group_size: int,
    scratch: _Scratch,
) -> None:
    floats = at(scratch.floats, task.thread)
    rounded = at(scratch.rounded, task.thread * WIDTH)
    small_weights = at(census, task.start // CENSUS_ROWS)
    words = ceil_div(inputs, group_size) * (1 + group_size // 2)  # all but the groups' sums

    for first in range(task.start, task.stop, WIDTH):
        rows = min(WIDTH, task.stop - first)
        for row in range(rows):
            source = at(weight, first + row)
            for k in range(inputs):
                floats[k] = source[k]
            round_row(at(rounded, row), floats, inputs, group_size, np.bool_(True))
            count_small_weights(small_weights, floats, at(rounded, row), inputs, group_size)
        _transpose(at(panels, first // WIDTH), rounded, rows, words)


@function
def _code_shift(k: int, bits: int) -> int:
    """Where in its word the code of depth `k` lies."""
    return (k % 2) * 16 + (k // 2 * bits) % 16


def _pack_codes(
    task: Task, panels: Pointer, census: Pointer, weight: _Codes, inputs: int, group_size: int
) -> None:
    bits = code_bits(panels)
    codes_per_word = 32 // bits
    zero_weights = at(census, task.start // CENSUS_ROWS)

    for row in range(task.start, task.stop):
        codes = at(weight.codes, row)
        target = at(panels, row // WIDTH) + row % WIDTH
        for first in range(0, inputs, group_size):
            stored_group = first // weight.group_size
            scale = np.float32(at(weight.scales, row)[stored_group]).view(np.int32)
            rounded_scale = (scale + 128) & ~ZERO_POINT_MASK
            zero_point = at(weight.zeros, row)[stored_group]
            target[0] = rounded_scale | zero_point
            target = target + WIDTH

            for k in range(first, first + group_size):
                zero_weights[k] += np.float32(codes[k] == zero_point)

            for k in range(first, first + group_size, codes_per_word):
                word = 0
                for i in range(codes_per_word):
                    word |= codes[k + i] << _code_shift(i, bits)
                target[0] = word
                target = target + WIDTH


@function
def _weight_at(column: Pointer, k: int, group_size: int) -> float:
    """The weight at depth `k` in one column of a panel."""
    bits = code_bits(column)
    if bits == 0:
        return float(column[k * WIDTH])

    group = k // group_size
    group_words = 1 + group_size * bits // 32
    header = int(column[group * group_words * WIDTH])
    scale = np.int32(header & ~ZERO_POINT_MASK).view(np.float32)

    headers_before = group + 1
    word = int(column[(k * bits // 32 + headers_before) * WIDTH])
    code = (word >> _code_shift(k, bits)) & ((1 << bits) - 1)
    steps = np.int16(code) if bits == 16 else code - (header & ZERO_POINT_MASK)
    return float(steps * scale)


def _look_up(
    task: Task,
    out: Pointer,
    tokens: Pointer,
    first_token: int,
    panels: Pointer,
    table_rows: int,
    width: int,
    group_size: int,
) -> None:
    for row in range(task.start, task.stop):
        index = tokens[row] - first_token
        is_held = 0 <= index < table_rows
        column = at(panels, index // WIDTH) + lane(panels, index % WIDTH)
        for k in range(width):
            at(out, row)[k] = _weight_at(column, k, group_size) if is_held else 0.0


def _bits(weight: Tensor | Quantized) -> int:
    return weight.bits if isinstance(weight, Quantized) else 16


def _group_size(weight: Tensor | Quantized) -> int | None:
    """The size of the integer tile's groups, if any suits the weight's own."""
    inputs = weight.shape[-1]
    unit = max(UNROLL * 32 // _bits(weight), WIDTH)

    if isinstance(weight, Quantized) and weight.group < inputs:
        sizes = range(_LONGEST_GROUP, 0, -unit)
        return next((size for size in sizes if weight.group % size == 0), None)
    groups = ceil_div(inputs, _LONGEST_GROUP)
    return ceil_div(inputs, groups * unit) * unit


def can_pack(weight: Tensor | Quantized) -> bool:
    return _group_size(weight) is not None


class Panels:
    """One matrix or a stack, packed for the tile. The last panel of each is padded with zeros.

    Quantized weights stay integers. 16-bit floats become integers where that is faster, unless
    they have many outlier channels.
    """

    packed: Tagged

    def __init__(self, launch: Launcher, store: WeightStore, weight: Tensor | Quantized) -> None:
        self._launch = launch
        self.matrices, self.outputs, self.inputs = (1, *weight.shape)[-3:]
        self.count = ceil_div(self.outputs, WIDTH)
        """The panels of each matrix."""
        self.group_size = 0
        """0 for panels of floats."""
        self.outliers: Outliers | None = None

        if isinstance(weight, Quantized) or (PAIR_PRODUCT and weight.itemsize == 2):
            self._pack_integers(store, weight)
        else:
            self._pack_floats(weight, store.take(self._shape(self.inputs), weight.dtype))

    @property
    def depth(self) -> int:
        """The inputs, padded to whole groups."""
        unit = self.group_size or 1
        return ceil_div(self.inputs, unit) * unit

    def rows(self, tokens: Tensor, first_token: int) -> Tensor:
        """The rows of a table that starts at `first_token`, and zeros for tokens that it lacks."""
        out = torch.empty(len(tokens), self.inputs, dtype=torch.float32)
        self._launch(
            _look_up,
            out,
            tokens,
            first_token,
            self.packed,
            self.outputs,
            self.inputs,
            self.group_size,
            rows=len(tokens),
        )
        if self.outliers:
            self.outliers.restore(out, tokens, first_token)
        return out

    def _shape(self, vectors: int) -> tuple[int, int, int]:
        return self.matrices * self.count, vectors, WIDTH

    def _pack_integers(self, store: WeightStore, weight: Tensor | Quantized) -> None:
        bits = _bits(weight)
        self.group_size = _group_size(weight) or 0
        headers = self.depth // self.group_size
        words = self.depth * bits // 32
        self.packed = Tagged(store.take(self._shape(headers + words), torch.int32), f"fixed{bits}")

        blocks = ceil_div(self.outputs, CENSUS_ROWS)
        census = torch.zeros(self.matrices, blocks, self.depth, dtype=torch.float32)
        if isinstance(weight, Quantized):
            self._pack_codes(weight, census)
        else:
            self._pack_rounded(weight, census)

        is_outlier = find_outliers(census[..., : self.inputs], weight)
        outliers = int(is_outlier.sum())
        if isinstance(weight, Tensor) and outliers > _MOST_OUTLIERS * is_outlier.numel():
            self._repack_as_floats(weight)
        elif outliers:
            self.outliers = Outliers(self._launch, weight, is_outlier)

    def _repack_as_floats(self, weight: Tensor) -> None:
        """Floats fit where the integers were, which have headers besides."""
        shape = self._shape(self.inputs)
        memory = self.packed.tensor.flatten().view(weight.dtype)[: math.prod(shape)]
        self.group_size = 0
        self._pack_floats(weight, memory.zero_().view(shape))

    def _pack_floats(self, weight: Tensor, memory: Tensor) -> None:
        self.packed = Tagged(memory, str(weight.dtype))
        for index, matrix in enumerate(self._as_stack(weight)):
            self._pack(_pack_floats, index, matrix, self.inputs)

    def _pack_rounded(self, weight: Tensor, census: Tensor) -> None:
        threads = self._launch.threads
        words = row_words(self.inputs, self.group_size)
        scratch = _Scratch(
            floats=torch.empty(threads, self.inputs, dtype=torch.float32),
            rounded=torch.empty(threads * WIDTH, words, dtype=torch.int32),
        )
        for index, matrix in enumerate(self._as_stack(weight)):
            self._pack(
                _pack_rounded, index, census[index], matrix, self.inputs, self.group_size, scratch
            )

    def _pack_codes(self, weight: Quantized, census: Tensor) -> None:
        padding = self.depth - self.inputs
        padded = functional.pad(weight.codes, (0, padding)) if padding else weight.codes
        stacks = [self._as_stack(each) for each in (padded, weight.scales, weight.zeros)]
        for index, (codes, scales, zeros) in enumerate(zip(*stacks, strict=True)):
            matrix = _Codes(codes, scales, zeros, weight.group)
            self._pack(_pack_codes, index, census[index], matrix, self.inputs, self.group_size)

    def _as_stack(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(self.matrices, self.outputs, -1)

    def _pack(self, kernel: Kernel, matrix: int, *arguments: Argument) -> None:
        """Run a packing kernel on one matrix. A task has one block of the census."""
        panels = Tagged(self.packed.tensor[matrix * self.count :], self.packed.element)
        self._launch(kernel, panels, *arguments, rows=self.outputs, rows_per_task=CENSUS_ROWS)
