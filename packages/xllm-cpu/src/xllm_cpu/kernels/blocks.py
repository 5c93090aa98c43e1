"""Projections, experts and token tables whose weights are GGUF's Q5_0 or K-quants."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import BLOCK_FORMATS, GatedActivation, Quantized
from xllm_cpu.jit.block_tile import Stretch, add_product, row_block_bytes, store_terms
from xllm_cpu.jit.blocks import (
    QUADS,
    UNPACKED_VECTORS,
    block_vectors,
    header_vectors,
    pieces_of,
    sub_blocks,
    unpack,
)
from xllm_cpu.jit.byte_tile import BLOCK
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import as_floats, at, every, strided
from xllm_cpu.jit.tiles import STREAMS
from xllm_cpu.jit.vectors import load, load_part, store
from xllm_cpu.launcher import ALL_ROWS, Launcher, Tagged, Task
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import WeightStore, per_thread

_STRETCH_BLOCKS = 16  # which, unpacked, leave room in the L1 cache for the rows
_ROWS_PER_TASK = 96
_WEIGHTS_PACKED_AT_ONCE = 1 << 20
_NO_COUNTS = torch.zeros(1, dtype=torch.int32)  # never read


class _Weights(NamedTuple):
    """A stack of packed matrices. Slice `s` of each has its panels `s` and `s + slices`."""

    packed: Pointer
    panels: int
    slices: int
    blocks: int
    stretch: Stretch
    stretch_size: int
    """In halves of a panel."""
    block_bytes: int
    """In a row of activations."""
    rooms: Pointer
    """One for each thread, in which a stretch is unpacked."""


def _round(task: Task, out: Pointer, x: Pointer, width: int, weights: _Weights) -> None:
    for row in range(task.start, task.stop):
        terms = strided(at(out, row), weights.blocks * weights.block_bytes)
        for block in range(weights.blocks):
            values = at(x, row) + block * BLOCK
            count = width - block * BLOCK
            first = load_part(values, count)
            second = load_part(values + WIDTH, count - WIDTH) if WIDTH < BLOCK else first
            target = terms + block * weights.block_bytes
            store_terms(target, weights.stretch.terms, first, second, weights.packed)


def _project(
    task: Task,
    out: Pointer,
    x: Pointer,
    weights: _Weights,
    bias: Pointer,
    counts: Pointer,
    experts: int,
) -> None:
    """Without experts a task has some rows. With them it has all those of one that is busy."""
    busy_experts_before, index = divmod(task.column, weights.slices)
    matrix = 0
    first = task.start
    rows = 0 if experts else task.stop - task.start
    for expert in range(experts):
        if counts[expert] and busy_experts_before == 0:
            matrix, rows = expert, counts[expert]
            break
        busy_experts_before -= counts[expert] > 0
        first += counts[expert]

    if rows:
        room = at(weights.rooms, task.thread)
        _multiply_slice(at(out, first), at(x, first), rows, weights, matrix, index, bias, room)


@function
def _multiply_slice(
    out: Pointer,
    x: Pointer,
    rows: int,
    weights: _Weights,
    matrix: int,
    index: int,
    bias: Pointer,
    room: Pointer,
) -> None:
    """A stretch of each panel in turn, while the next stretches are fetched side by side."""
    columns = range(index * WIDTH, weights.panels * WIDTH, weights.slices * WIDTH)
    for row in range(rows):
        for column in columns:
            store(at(out, row) + column, load(bias + column))

    most_blocks, group_blocks, terms = weights.stretch
    size = weights.stretch_size
    panels = every(at(weights.packed, matrix * weights.panels + index), weights.slices)
    x = strided(x, weights.blocks * weights.block_bytes)

    for done in range(0, weights.blocks, most_blocks):
        stretch = Stretch(min(most_blocks, weights.blocks - done), group_blocks, terms)
        own_size = size * stretch.blocks // most_blocks
        source = x + done * weights.block_bytes
        for stream, column in enumerate(columns):
            upcoming = panels + own_size + stream * size // STREAMS
            panel = at(panels, stream)
            add_product(out + column, source, rows * terms, panel, room, stretch, upcoming, size)
        panels = panels + size


def _look_up(
    task: Task,
    out: Pointer,
    tokens: Pointer,
    first_token: int,
    table_rows: int,
    width: int,
    weights: _Weights,
    sub_block: int,
    zero: int,
) -> None:
    room = at(weights.rooms, task.thread)
    most_blocks, group_blocks, _ = weights.stretch
    for row in range(task.start, task.stop):
        index = tokens[row] - first_token
        if not 0 <= index < table_rows:
            for k in range(width):
                at(out, row)[k] = 0.0
            continue

        panel = at(weights.packed, index // WIDTH)
        for done in range(0, weights.blocks, most_blocks):
            blocks = min(most_blocks, weights.blocks - done)
            unpack(room, panel, blocks, group_blocks)
            for k in range(min(blocks * BLOCK, width - done * BLOCK)):
                at(out, row)[done * BLOCK + k] = _weight_at(
                    room + index % WIDTH, k, sub_block, zero
                )
            panel = panel + weights.stretch_size


@function
def _weight_at(column: Pointer, k: int, sub_block: int, zero: int) -> float:
    """The weight at depth `k` in one column of unpacked blocks."""
    block = column + k // BLOCK * UNPACKED_VECTORS * WIDTH
    depth = k % BLOCK
    code = (block[depth // 4 * WIDTH] >> (8 * (depth % 4))) & 0xFF
    factors = as_floats(block) + (QUADS + (2 if depth >= sub_block else 0)) * WIDTH
    return float(np.float32(code - zero) * factors[0] - factors[WIDTH])


def _panels_of(weight: Quantized, rows: slice) -> Tensor:
    """Some rows of a matrix as `[panels, halves]`. Rows and groups are padded with zero scales."""
    form = BLOCK_FORMATS[weight.kind]
    inputs = weight.shape[-1]
    depth = ceil_div(inputs, weight.group) * weight.group

    def by_column(values: Tensor, length: int, count: int) -> Tensor:
        """`[panels, length / count, count, WIDTH]`."""
        padding = 0, length - values.shape[1], 0, -len(values) % WIDTH
        padded = functional.pad(values, padding) if any(padding) else values
        return padded.view(-1, WIDTH, length // count, count).permute(0, 2, 3, 1).contiguous()

    def floats(values: Tensor) -> Tensor:
        return by_column(values[rows].half().view(torch.int16), depth // weight.group, 1)

    def fields(values: Tensor) -> Tensor:
        per_block = sub_blocks(form)
        return by_column(values[rows].short(), depth // BLOCK * per_block, per_block)

    quads = by_column(weight.codes[rows].contiguous().view(torch.int32), depth // 4, QUADS)
    words = _words(quads.view(torch.uint8), form.bits).view(torch.int16).flatten(2)
    if weight.sub_scales is None:
        return torch.cat([floats(weight.scales).flatten(2), words], -1).flatten(1)

    headers = [floats(each) for each in (weight.scales, weight.minimums) if each is not None]
    subs = [fields(each) for each in (weight.sub_scales, weight.sub_minimums) if each is not None]
    halves = torch.zeros_like(subs[0][:, :, 0])
    for index, field in enumerate(torch.cat(subs, 2).unbind(2)):
        halves |= (field & (2**form.sub_scale_bits - 1)) << (index * form.sub_scale_bits)

    groups = torch.cat([halves, words], -1).view(len(words), depth // weight.group, -1)
    return torch.cat([*(header.flatten(2) for header in headers), groups], -1).flatten(1)


def _words(quads: Tensor, bits: int) -> Tensor:
    """From `[panels, blocks, QUADS, bytes]` to `[panels, blocks, bits, bytes]`."""
    words = quads.new_zeros(*quads.shape[:2], bits, quads.shape[-1])
    for piece in pieces_of(bits):
        field = (quads[:, :, piece.quad] >> piece.bit_of_code) & (2**piece.width - 1)
        words[:, :, piece.word] |= field << piece.bit_of_byte
    return words


def unpacking_rooms(threads: int) -> Tensor:
    """The scratch memory that all of an engine's products share."""
    return per_thread(threads, _STRETCH_BLOCKS * UNPACKED_VECTORS * WIDTH, torch.int32)


class BlockProduct:
    """A linear layer or a token table, or with a stack of weights a grouped matmul."""

    def __init__(
        self,
        launch: Launcher,
        store: WeightStore,
        rooms: Tensor,
        weight: Quantized,
        *,
        precise: bool,
        bias: Tensor | None = None,
        activation: GatedActivation | None = None,
    ) -> None:
        """If `precise`, activations keep 16 bits."""
        self._launch = launch
        self._activation = activation
        self._form = BLOCK_FORMATS[weight.kind]
        self._matrices, self._outputs, self._inputs = (1, *weight.shape)[-3:]

        panels = ceil_div(self._outputs, WIDTH)
        self._bias = torch.zeros(panels * WIDTH, dtype=torch.float32)
        if bias is not None:
            self._bias[: len(bias)] = bias

        group_blocks = weight.group // BLOCK
        groups = ceil_div(self._inputs, weight.group)
        group_size = (header_vectors(self._form) + group_blocks * block_vectors(self._form)) * WIDTH
        packed = store.take((self._matrices * panels, groups * group_size), torch.int16)
        self._pack(weight, packed.view(self._matrices, panels, -1))

        stretch_groups = _STRETCH_BLOCKS // group_blocks
        self._weights = _Weights(
            packed=Tagged(packed, weight.kind),
            panels=panels,
            slices=ceil_div(panels, STREAMS),
            blocks=groups * group_blocks,
            stretch=Stretch(stretch_groups * group_blocks, group_blocks, 2 if precise else 1),
            stretch_size=stretch_groups * group_size,
            block_bytes=row_block_bytes(self._form),
            rooms=rooms,
        )

    def __call__(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        """`counts` are the rows of each expert."""
        if x.shape[-1] != self._inputs:
            raise ValueError(
                f"rows of {x.shape[-1]} cannot go through a projection of {self._inputs} inputs"
            )
        weights = self._weights
        row_bytes = weights.stretch.terms * weights.blocks * weights.block_bytes
        rounded = torch.empty(len(x), row_bytes, dtype=torch.uint8)
        self._launch(_round, rounded, x, self._inputs, weights, rows=len(x), rows_per_task=4)

        out = torch.empty(len(x), len(self._bias), dtype=torch.float32)
        self._launch(
            _project,
            out,
            rounded,
            weights,
            self._bias,
            *((_NO_COUNTS, 0) if counts is None else (counts, self._matrices)),
            rows=len(x),
            rows_per_task=_ROWS_PER_TASK if counts is None else ALL_ROWS,
            columns=min(self._matrices, len(x)) * weights.slices,
        )
        out = out if self._outputs == len(self._bias) else out[:, : self._outputs]
        return self._activation(out) if self._activation else out

    def lookup(self, tokens: Tensor, first_token: int = 0) -> Tensor:
        """The rows of a table that starts at `first_token`, and zeros for tokens that it lacks."""
        out = torch.empty(len(tokens), self._inputs, dtype=torch.float32)
        self._launch(
            _look_up,
            out,
            tokens,
            first_token,
            self._outputs,
            self._inputs,
            self._weights,
            self._form.sub_block or BLOCK,
            self._form.zero,
            rows=len(tokens),
        )
        return out

    def _pack(self, weight: Quantized, packed: Tensor) -> None:
        rows = {name: each.flatten(end_dim=-2) for name, each in weight.by_output.items()}
        flat = weight.with_fields(rows)
        at_once = ceil_div(_WEIGHTS_PACKED_AT_ONCE, self._inputs * WIDTH)
        for matrix, panels in enumerate(packed):
            first = matrix * self._outputs
            end = first + self._outputs
            for part in panels.split(at_once):
                stop = min(first + at_once * WIDTH, end)
                part.copy_(_panels_of(flat, slice(first, stop)))
                first = stop
