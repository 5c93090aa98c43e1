"""Weights packed into panels, and rows of a token table read back out of them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Quantized
from xllm_cpu.jit.byte_tile import BLOCK
from xllm_cpu.jit.codes import (
    BYTE_ORDER,
    CODE_BITS,
    LEAST_MXFP4_SCALE,
    MANTISSA_BITS,
    MXFP4_LEVELS,
    MXFP4_STEP,
    MXFP4_ZERO_POINT,
    PACKED_AT_ONCE,
    ZERO_POINT_MASK,
    code_bits,
    header_words,
    is_mxfp4,
    pack,
    panel_size,
    panel_words,
)
from xllm_cpu.jit.compiler import ceil_div, function, inlined
from xllm_cpu.jit.integer_tile import LONGEST_GROUP
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, lane
from xllm_cpu.jit.tiles import UNROLL
from xllm_cpu.jit.vectors import copy, transpose
from xllm_cpu.kernels.outliers import CENSUS_ROWS, Outliers, count_small_weights, find_outliers
from xllm_cpu.kernels.rounding import round_row, row_words
from xllm_cpu.launcher import Argument, Kernel, Launcher, Tagged, Task
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH
from xllm_cpu.memory import WeightStore

_MOST_OUTLIERS = 1 / 32  # of a matrix's inputs; with more, the float tile is the faster way
_ELEMENTS = {"int8": "fixed8", "int4": "fixed4", "mxfp4": "mxfp4"}
_GROUP_COST = 8  # what its header and its scaling cost, in inputs


class _Codes(NamedTuple):
    """One quantized matrix, as `Quantized` has it."""

    codes: Pointer
    scales: Pointer
    zeros: Pointer
    group_size: int


class _Scratch(NamedTuple):
    """Room for each thread."""

    floats: Pointer
    """A row of weights."""
    words: Pointer
    """`WIDTH` rows, each laid out like a column of a panel."""
    square: Pointer
    """`WIDTH` vectors."""


@function
def _transpose(panel: Pointer, source: Pointer, rows: int, depth: int, square: Pointer) -> None:
    """Make the rows of `source` the columns of a panel, through a `square` of `WIDTH` vectors."""
    in_squares = depth - depth % WIDTH if rows == WIDTH else 0
    for first in range(0, in_squares, WIDTH):
        for row in range(WIDTH):
            copy(square + row * WIDTH, at(source, row) + first)
        transpose(square, square)
        for k in range(WIDTH):  # `transpose` took the depths to be in `lane` order
            copy(panel + (first + lane(panel, k)) * WIDTH, square + k * WIDTH)

    for row in range(rows):
        column = panel + lane(panel, row)
        for k in range(in_squares, depth):
            column[k * WIDTH] = at(source, row)[k]


def _pack_floats(
    task: Task, panels: Pointer, weight: Pointer, inputs: int, squares: Pointer
) -> None:
    for first in range(task.start, task.stop, WIDTH):
        rows = min(WIDTH, task.stop - first)
        panel = at(panels, first // WIDTH)
        _transpose(panel, at(weight, first), rows, inputs, at(squares, task.thread))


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
    rounded = at(scratch.words, task.thread * WIDTH)
    square = at(scratch.square, task.thread)
    small_weights = at(census, task.start // CENSUS_ROWS)
    words = ceil_div(inputs, group_size) * (1 + group_size // 2)

    for first in range(task.start, task.stop, WIDTH):
        rows = min(WIDTH, task.stop - first)
        for row in range(rows):
            source = at(weight, first + row)
            for k in range(inputs):
                floats[k] = source[k]
            round_row(at(rounded, row), floats, inputs, group_size, np.bool_(True))
            count_small_weights(small_weights, floats, at(rounded, row), inputs, group_size)
        _transpose(at(panels, first // WIDTH), rounded, rows, words, square)


@inlined
def _pack_row(
    target: Pointer, census: Pointer, weight: _Codes, row: int, depth: int, group_size: int
) -> None:
    """Lay out one output's headers and codes, and count its weights that are zero."""
    codes = at(weight.codes, row)
    groups_per_scale = ceil_div(weight.group_size, group_size)

    for group in range(depth // group_size):
        stored = group if groups_per_scale == 1 else group // groups_per_scale
        scale_bits = np.float32(at(weight.scales, row)[stored]).view(np.int32)
        zero_point = at(weight.zeros, row)[stored]
        if is_mxfp4(target):
            target[0] = scale_bits >> MANTISSA_BITS
        else:
            target[0] = ((scale_bits + 128) & ~ZERO_POINT_MASK) | zero_point
        target = target + 1

        first = group * group_size
        for part in range(group_size // PACKED_AT_ONCE):
            k = first + part * PACKED_AT_ONCE
            pack(target, codes + k, census + k, zero_point)
            target = target + PACKED_AT_ONCE * code_bits(target) // 32


@inlined
def _transpose_mxfp4(
    panel: Pointer, source: Pointer, rows: int, depth: int, group_size: int
) -> None:
    """As `_transpose`, but a header becomes a byte. The panel must hold zeros."""
    code_words = group_size * code_bits(panel) // 32
    for group in range(depth // group_size):
        headers = panel + panel_words(panel, group * group_size, group)
        codes = panel + panel_words(panel, group * group_size, group + 1)
        for row in range(rows):
            words = at(source, row) + group * (1 + code_words)
            headers[row // 4] |= words[0] << (8 * (row % 4))
            for word in range(code_words):
                codes[word * WIDTH + row] = words[1 + word]


def _pack_codes(
    task: Task,
    panels: Pointer,
    census: Pointer,
    weight: _Codes,
    depth: int,
    group_size: int,
    scratch: _Scratch,
) -> None:
    packed = at(scratch.words, task.thread * WIDTH)
    zero_weights = at(census, task.start // CENSUS_ROWS)
    square = at(scratch.square, task.thread)

    for first in range(task.start, task.stop, WIDTH):
        rows = min(WIDTH, task.stop - first)
        for row in range(rows):
            _pack_row(at(packed, row), zero_weights, weight, first + row, depth, group_size)

        panel = at(panels, first // WIDTH)
        if is_mxfp4(panel):
            _transpose_mxfp4(panel, packed, rows, depth, group_size)
        else:
            _transpose(panel, packed, rows, panel_size(panel, depth, group_size) // WIDTH, square)


@function
def _weight_at(panel: Pointer, column: int, k: int, group_size: int) -> float:
    """The weight at depth `k` in one column of a panel."""
    bits = code_bits(panel)
    if bits == 0:
        return float(panel[k * WIDTH + column])

    group = k // group_size
    headers = panel + panel_words(panel, group * group_size, group)
    first_in_word = k - k % (32 // bits)
    word = int(panel[panel_words(panel, first_in_word, group + 1) + column])
    shift = 8 * BYTE_ORDER[k % 4] + (k // 4 * bits) % 8
    code = (word >> shift) & ((1 << bits) - 1)

    if is_mxfp4(panel):
        exponent = (int(headers[column // 4]) >> (8 * (column % 4))) & 0xFF
        power = np.int32(max(exponent << MANTISSA_BITS, LEAST_MXFP4_SCALE)).view(np.float32)
        return float((MXFP4_LEVELS[code] - MXFP4_ZERO_POINT) * MXFP4_STEP * power)

    header = int(headers[column])
    scale = np.int32(header & ~ZERO_POINT_MASK).view(np.float32)
    if bits == 16:
        return float(np.int16(word >> (16 * (k % 2))) * scale)
    return float((code - (header & ZERO_POINT_MASK)) * scale)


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
        panel = at(panels, index // WIDTH)
        column = lane(panels, index % WIDTH)
        for k in range(width):
            at(out, row)[k] = _weight_at(panel, column, k, group_size) if is_held else 0.0


def _element(weight: Tensor | Quantized) -> str:
    """That of its panels, if they hold integers."""
    return _ELEMENTS[weight.kind] if isinstance(weight, Quantized) else "fixed16"


def _group_size(weight: Tensor | Quantized) -> int | None:
    """The size of the integer tile's groups, if any suits the weight's own."""
    inputs = weight.shape[-1]
    unit = max(UNROLL * 32 // CODE_BITS[_element(weight)], WIDTH)

    if isinstance(weight, Quantized) and weight.group < inputs:
        sizes = range(LONGEST_GROUP, 0, -unit)
        return next((size for size in sizes if weight.group % size == 0), None)

    # The choice is free: take the size that wastes least on padding and headers.
    sizes = range(LONGEST_GROUP, 0, -unit if isinstance(weight, Tensor) else -BLOCK)
    return min(sizes, key=lambda size: ceil_div(inputs, size) * (size + _GROUP_COST))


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
            self._pack_floats(weight, store.take(self._shape(self.inputs * WIDTH), weight.dtype))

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

    def _shape(self, panel_elements: int) -> tuple[int, int]:
        return self.matrices * self.count, panel_elements

    def _pack_integers(self, store: WeightStore, weight: Tensor | Quantized) -> None:
        element = _element(weight)
        self.group_size = _group_size(weight) or 0
        headers = self.depth // self.group_size * header_words(element)
        words = self.depth * CODE_BITS[element] // 32 * WIDTH
        self.packed = Tagged(store.take(self._shape(headers + words), torch.int32), element)

        blocks = ceil_div(self.outputs, CENSUS_ROWS)
        census_shape = self.matrices, blocks, self.depth
        if isinstance(weight, Quantized):
            census = torch.zeros(census_shape, dtype=torch.uint8)
            self._pack_codes(weight, census)
        else:
            census = torch.zeros(census_shape, dtype=torch.float32)
            self._pack_rounded(weight, census)

        is_outlier = find_outliers(census[..., : self.inputs], weight)
        outliers = int(is_outlier.sum())
        if isinstance(weight, Tensor) and outliers > _MOST_OUTLIERS * is_outlier.numel():
            self._repack_as_floats(weight)
        elif outliers:
            self.outliers = Outliers(self._launch, weight, is_outlier)

    def _repack_as_floats(self, weight: Tensor) -> None:
        """Floats fit where the integers were, which have headers besides."""
        shape = self._shape(self.inputs * WIDTH)
        memory = self.packed.tensor.flatten().view(weight.dtype)[: math.prod(shape)]
        self.group_size = 0
        self._pack_floats(weight, memory.zero_().view(shape))

    def _pack_floats(self, weight: Tensor, memory: Tensor) -> None:
        self.packed = Tagged(memory, str(weight.dtype))
        squares = torch.empty(self._launch.threads, WIDTH * WIDTH, dtype=weight.dtype)
        for index, matrix in enumerate(self._as_stack(weight)):
            self._pack(_pack_floats, index, matrix, self.inputs, squares)

    def _pack_rounded(self, weight: Tensor, census: Tensor) -> None:
        scratch = self._scratch()
        for index, matrix in enumerate(self._as_stack(weight)):
            self._pack(
                _pack_rounded, index, census[index], matrix, self.inputs, self.group_size, scratch
            )

    def _pack_codes(self, weight: Quantized, census: Tensor) -> None:
        scratch = self._scratch()
        padding = self.depth - self.inputs
        padded = functional.pad(weight.codes, (0, padding)) if padding else weight.codes
        stacks = [self._as_stack(each) for each in (padded, weight.scales, weight.zeros)]
        for index, (codes, scales, zeros) in enumerate(zip(*stacks, strict=True)):
            matrix = _Codes(codes, scales, zeros, weight.group)
            self._pack(
                _pack_codes, index, census[index], matrix, self.depth, self.group_size, scratch
            )

    def _scratch(self) -> _Scratch:
        threads = self._launch.threads
        most_words = row_words(self.inputs, self.group_size)
        words = torch.empty(threads * WIDTH, most_words, dtype=torch.int32)
        return _Scratch(
            floats=torch.empty(threads, self.inputs, dtype=torch.float32),
            words=Tagged(words, self.packed.element),
            square=torch.empty(threads, WIDTH * WIDTH, dtype=torch.int32),
        )

    def _as_stack(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(self.matrices, self.outputs, -1)

    def _pack(self, kernel: Kernel, matrix: int, *arguments: Argument) -> None:
        """Run a packing kernel on one matrix. A task has one block of the census."""
        panels = Tagged(self.packed.tensor[matrix * self.count :], self.packed.element)
        self._launch(kernel, panels, *arguments, rows=self.outputs, rows_per_task=CENSUS_ROWS)
