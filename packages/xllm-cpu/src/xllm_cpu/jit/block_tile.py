"""The register tile on GGUF's blocks, times activations that are rounded to bytes.

A row of activations holds, for each block, a float32 scale, a word for each sub-block, and the
signed bytes. With minimums that word is the sub-block's negated sum. Without, it is what the
integer sum starts from, which takes the zero point off the codes. `blocks` describes the panels.

Activations that are to keep 16 bits are two such rows, or terms: the second is what rounding took
from the first.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba import types

from xllm.backend import BLOCK_FORMATS, BlockFormat
from xllm_cpu.jit.blocks import (
    QUADS,
    Block,
    block_vectors,
    packed_blocks,
    sub_blocks,
    unpack,
    unpacked_blocks,
)
from xllm_cpu.jit.byte_tile import BLOCK, LARGEST_BYTE, round_block
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.dots import as_lanes, dot_byte_pairs, dot_bytes, dot_pairs
from xllm_cpu.jit.language import (
    F32,
    I16,
    I32,
    I64,
    INTS,
    Address,
    Builder,
    Pointer,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.tiles import FULL_PACE, STREAMS, Prefetcher, Tile, start_totals
from xllm_cpu.jit.vectors import broadcast, concatenate, fma, load, shuffle, splat, store
from xllm_cpu.machine import BYTE_DOT, BYTE_PAIR_PRODUCT, TILE_ROWS, WIDTH

_MOST_PACKED_ROWS = TILE_ROWS // 2
"""More rows than this share blocks that are unpacked beforehand."""
_SUMS_IN_HALVES = BYTE_DOT is None and BYTE_PAIR_PRODUCT is not None
"""Whether a word holds two sums of 16 bits. They may wrap around, as long as each ends in range."""
_LARGEST_HALF = 32_767
_ONES = INTS(0x00010001)


def row_block_bytes(form: BlockFormat) -> int:
    """Those of a block in a row of activations."""
    return 4 * (1 + sub_blocks(form)) + BLOCK


@primitive(types.void)
def store_terms(
    builder: Builder, rows: Address, terms: Value, first: Value, second: Value, panels: Address
) -> None:
    """Round a block for these panels. Its values are `first`, and `second` if it takes two."""
    form = BLOCK_FORMATS[panels.element]
    values = first if WIDTH == BLOCK else concatenate(builder, first, second)
    rest = _store_term(builder, rows, values, form)
    with builder.if_then(builder.icmp_unsigned(">", terms, I64(1))):
        _store_term(builder, rows.row(I64(1)), rest, form)


def _store_term(builder: Builder, block: Address, values: Value, form: BlockFormat) -> Value:
    """Returns what the rounding leaves out."""
    scale, codes = round_block(builder, values)
    integers = builder.sext(codes, ir.VectorType(I32, BLOCK))
    builder.store(scale, block.of(I64(0), F32))
    builder.store(codes, block.of(I64(row_block_bytes(form) - BLOCK), codes.type), align=4)

    def total(depths: list[int]) -> Value:
        chosen = shuffle(builder, integers, integers, depths)
        return call(builder, f"llvm.vector.reduce.add.v{len(depths)}i32", I32, chosen)

    size = BLOCK // sub_blocks(form)
    for sub_block in range(sub_blocks(form)):
        depths = list(range(sub_block * size, (sub_block + 1) * size))
        word = block.moved(I64(4 * (1 + sub_block)))
        if form.has_minimums:
            scaled = builder.fmul(builder.sitofp(total(depths), F32), scale)
            builder.store(builder.fneg(scaled), word.of(I64(0), F32))
        elif _SUMS_IN_HALVES:
            for half in range(2):
                start = builder.mul(
                    total([k for k in depths if k // 2 % 2 == half]), I32(-form.zero)
                )
                builder.store(builder.trunc(start, I16), word.of(I64(2 * half), I16))
        else:
            builder.store(builder.mul(total(depths), I32(-form.zero)), word.of(I64(0), I32))

    scales = splat(builder, scale)
    steps = shuffle(builder, scales, scales, [0] * BLOCK)
    return builder.fsub(values, builder.fmul(builder.sitofp(integers, values.type), steps))


def _dot(builder: Builder, total: Value, codes: Value, activations: Value) -> Value:
    """Add four products to each word. No code has the top bit, so it may pass for signed."""
    if BYTE_DOT:
        return dot_bytes(builder, total, codes, activations)
    if _SUMS_IN_HALVES:
        return dot_byte_pairs(builder, total, codes, activations)

    for left_shift in (0, 8):
        pairs = [as_lanes(builder, each, I16) for each in (codes, activations)]
        shifted = [builder.shl(each, each.type(left_shift)) for each in pairs]
        total = dot_pairs(builder, total, *(builder.ashr(each, each.type(8)) for each in shifted))
    return total


class _BlockTile:
    """Emits a tile of one panel. A sub-block's sum is exact, and those are added in order."""

    def __init__(self, builder: Builder, tile: Tile, form: BlockFormat) -> None:
        self._builder = builder
        self._tile = tile
        self._form = form
        self._quads = QUADS // sub_blocks(form)

        largest_pair = 2 * LARGEST_BYTE * (form.zero or (1 << form.bits) - 1)
        fitting = _LARGEST_HALF // largest_pair if _SUMS_IN_HALVES else QUADS
        self._quads_at_once = min(self._quads, fitting)

    def emit(self, loop: AbstractContextManager[Block]) -> None:
        """Add the product to the outputs, row after row: the terms of one row have the same."""
        builder = self._builder
        tile = self._tile
        totals = list(start_totals(builder, tile, in_memory=True).values())

        with loop as block:
            tile.prefetcher.advance(block_vectors(self._form))
            offset = builder.mul(block.number, I64(row_block_bytes(self._form)))
            rows = [row.moved(offset) for row in tile.rows]
            for sub_block in range(sub_blocks(self._form)):
                sums = self._sum(block, sub_block, rows)
                self._add_to_totals(totals, sums, block, sub_block, rows)

        for output, total in zip(tile.outputs.values(), totals, strict=True):
            store(builder, output, builder.fadd(load(builder, output), builder.load(total)))

    def _sum(self, block: Block, sub_block: int, rows: list[Address]) -> list[Value]:
        builder = self._builder
        first_quad_word = 1 + sub_blocks(self._form)
        starts = [INTS(None)] * len(rows)
        if not self._form.has_minimums:
            starts = [self._word(row, 1 + sub_block) for row in rows]

        quads = range(sub_block * self._quads, (sub_block + 1) * self._quads)
        whole = [INTS(None)] * len(rows)
        for first in range(0, len(quads), self._quads_at_once):
            sums = starts
            for quad in quads[first : first + self._quads_at_once]:
                codes = block.quad(quad)
                sums = [
                    _dot(builder, total, codes, self._word(row, first_quad_word + quad))
                    for total, row in zip(sums, rows, strict=True)
                ]
            if not _SUMS_IN_HALVES:
                return sums
            whole = [dot_pairs(builder, *each, _ONES) for each in zip(whole, sums, strict=True)]
        return whole

    def _word(self, row: Address, index: int) -> Value:
        return broadcast(self._builder, self._builder.load(row.of(I64(4 * index), I32)))

    def _add_to_totals(
        self,
        totals: list[Value],
        sums: list[Value],
        block: Block,
        sub_block: int,
        rows: list[Address],
    ) -> None:
        builder = self._builder
        scales = block.scale(sub_block)
        minimums = block.minimum(sub_block)
        for total, integers, row in zip(totals, sums, rows, strict=True):
            row_scale = splat(builder, builder.load(row.of(I64(0), F32)))
            value = builder.fmul(builder.sitofp(integers, scales.type), row_scale)
            after = fma(builder, value, scales, builder.load(total))
            if self._form.has_minimums:
                negated_sum = builder.load(row.of(I64(4 * (1 + sub_block)), F32))
                after = fma(builder, minimums, negated_sum, after)
            builder.store(after, total)


class Stretch(NamedTuple):
    """The depth that one product spans, and how its rows are laid out."""

    blocks: int
    group_blocks: int
    terms: int
    """The neighbouring rows of `x` whose products add up to one output."""


@primitive(types.void)
def _run_tile(
    builder: Builder,
    height: Value,
    first: Value,
    out: Address,
    x: Address,
    panel: Address,
    room: Address,
    stretch: Value,
    upcoming: Address,
    pace: Value,
) -> None:
    """Jump to the tile for `height` rows from `first` on. A negative height reads `room`."""
    blocks, group_blocks, terms = (builder.extract_value(stretch, field) for field in range(3))
    shift = builder.sub(terms, I64(1))
    loops: dict[int, Callable[[], AbstractContextManager[Block]]] = {}
    for count in range(1, _MOST_PACKED_ROWS + 1):
        loops[count] = partial(packed_blocks, builder, panel, blocks, group_blocks)
    for count in range(TILE_ROWS // 2, TILE_ROWS + 1):
        loops[-count] = partial(unpacked_blocks, builder, room, blocks)

    done = builder.append_basic_block()
    switch = builder.switch(height, done)
    for count, loop in loops.items():
        case = builder.append_basic_block()
        switch.add_case(I64(count), case)
        builder.position_at_end(case)

        rows = [builder.add(first, I64(row)) for row in range(abs(count))]
        tile = Tile(
            rows=[x.row(row) for row in rows],
            panels=[panel],
            outputs={(i, 0): out.row(builder.lshr(row, shift)) for i, row in enumerate(rows)},
            depth=blocks,
            accumulate=ir.IntType(1)(0),
            prefetcher=Prefetcher(builder, upcoming, pace),
        )
        _BlockTile(builder, tile, BLOCK_FORMATS[panel.element]).emit(loop())
        builder.branch(done)
    builder.position_at_end(done)


@function
def add_product(
    out: Pointer,
    x: Pointer,
    rows: int,
    panel: Pointer,
    room: Pointer,
    stretch: Stretch,
    upcoming: Pointer,
    size: int,
) -> None:
    """`out += x[:rows] @ panel`, over a stretch of `size` halves.

    Meanwhile as many are prefetched from the first `STREAMS` rows of `upcoming`.
    """
    unpacks = rows > _MOST_PACKED_ROWS
    if unpacks:
        unpack(room, panel, stretch.blocks, stretch.group_blocks)

    tiles = ceil_div(rows, TILE_ROWS)
    pace = ceil_div(FULL_PACE, tiles)
    row = 0
    for tile in range(tiles):
        height = (rows - row) // (tiles - tile)  # all are about as high
        ahead = upcoming + tile * size * pace // (FULL_PACE * STREAMS)
        _run_tile(-height if unpacks else height, row, out, x, panel, room, stretch, ahead, pace)
        row += height
