"""The register tile on bytes: quantized weights times activations that are rounded to 8 bits.

A row of activations holds, for each block of `BLOCK` values, their scale and their sum as float32,
and then their signed bytes, in the order of the weights'. `codes` describes the panels.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm_cpu.jit.codes import CODE_BITS, Header, in_byte_order, load_bytes, panel_words
from xllm_cpu.jit.dots import BYTE_DOT_IS_SIGNED, dot_byte_pairs, dot_bytes, dot_pairs
from xllm_cpu.jit.language import (
    F32,
    I8,
    I32,
    I64,
    INTS,
    Address,
    Builder,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.tiles import Cell, Tile, finish_totals, start_totals
from xllm_cpu.jit.vectors import ROUNDER, broadcast, concatenate
from xllm_cpu.machine import BYTE_DOT, BYTE_PAIR_PRODUCT, WIDTH

BLOCK = 32
"""Longer blocks would be faster, but their outliers cost more accuracy than 8-bit weights do."""
SUM_OFFSET = 4
VALUES_OFFSET = 8
BLOCK_BYTES = VALUES_OFFSET + BLOCK

LARGEST_BYTE = 127
_LEAST_SCALE = 2.0**-100
_FRACTION_BITS = 32
_QUADS = BLOCK // 4
# How many times two products with such codes can be added to a sum of 16 bits.
_QUADS_IN_16_BITS = {"fixed4": 8, "mxfp4": 4}
_ONES = INTS(0x00010001)


def multiplies_bytes(bits: int) -> bool:
    """Whether this processor has a byte tile for codes of so many bits."""
    return BYTE_DOT is not None or (bits == 4 and BYTE_PAIR_PRODUCT is not None)


def round_block(builder: Builder, values: Value) -> tuple[Value, Value]:
    """The scale and the signed bytes of a block of floats."""
    integers = ir.VectorType(I32, BLOCK)

    def repeated(scalar: Value) -> Value:
        vector = builder.insert_element(values.type(None), scalar, I32(0))
        return builder.shuffle_vector(vector, vector, integers(None))

    # Compared as integers, NaN is the largest magnitude, and so it spoils the scale.
    magnitudes = builder.and_(builder.bitcast(values, integers), integers(0x7FFFFFFF))
    peak = call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, magnitudes)
    step = builder.fmul(builder.bitcast(peak, F32), F32(1 / LARGEST_BYTE))
    scale = builder.fadd(step, F32(_LEAST_SCALE))

    steps = builder.fmul(values, repeated(builder.fdiv(F32(1), scale)))
    rounded = builder.bitcast(builder.fadd(steps, repeated(F32(ROUNDER))), integers)
    return scale, builder.trunc(rounded, ir.VectorType(I8, BLOCK))


@primitive(types.void)
def store_block(builder: Builder, block: Address, first: Value, second: Value) -> None:
    """Round a block's values: those of `first`, and of `second` if it takes two vectors."""
    values = first if WIDTH == BLOCK else concatenate(builder, first, second)
    scale, codes = round_block(builder, values)
    integers = ir.VectorType(I32, BLOCK)
    total = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, builder.sext(codes, integers))

    builder.store(scale, block.of(I64(0), F32))
    builder.store(builder.fmul(builder.sitofp(total, F32), scale), block.of(I64(SUM_OFFSET), F32))
    ordered = in_byte_order(builder, codes, range(0, BLOCK, 4))
    builder.store(ordered, block.of(I64(VALUES_OFFSET), ordered.type), align=4)


def load_scale_and_sum(builder: Builder, block: Address) -> tuple[Value, Value]:
    return builder.load(block.of(I64(0), F32)), builder.load(block.of(I64(SUM_OFFSET), F32))


class ByteTile:
    """Emits a tile on bytes. A block's sum is exact, and the blocks are added in order.

    A group of weights is a whole number of blocks.
    """

    def __init__(self, builder: Builder, tile: Tile, group_size: Value) -> None:
        self._builder = builder
        self._tile = tile
        self._element = tile.panels[0].element
        self._block_vectors = BLOCK * CODE_BITS[self._element] // 32
        self._bias = 128 if BYTE_DOT_IS_SIGNED and self._element == "fixed8" else 0

        self._group_words = panel_words(builder, tile.panels[0], group_size, I64(1))
        blocks = builder.udiv(group_size, I64(BLOCK))
        # In fixed point and rounded up, so that the loop need not divide.
        self._groups_per_block = builder.add(builder.udiv(I64(1 << _FRACTION_BITS), blocks), I64(1))

    def emit(self) -> None:
        builder = self._builder
        tile = self._tile
        totals = start_totals(builder, tile, in_memory=True)

        with cgutils.for_range(builder, builder.udiv(tile.depth, I64(BLOCK))) as block:
            header_offset, code_offset = self._offsets(block.index)
            tile.prefetcher.move_to(builder.mul(code_offset, I64(len(tile.panels))))
            tile.prefetcher.advance((self._block_vectors + 1) * len(tile.panels))

            rows = [row.moved(builder.mul(block.index, I64(BLOCK_BYTES))) for row in tile.rows]
            sums = self._sum_block(rows, [panel.moved(code_offset) for panel in tile.panels])
            headers = [panel.moved(header_offset) for panel in tile.panels]
            self._add_to_totals(totals, sums, rows, headers)

        finish_totals(builder, tile, totals)

    def _offsets(self, block: Value) -> tuple[Value, Value]:
        """Where a panel has the headers of a block's group, and the block's codes."""
        builder = self._builder
        group = builder.lshr(builder.mul(block, self._groups_per_block), I64(_FRACTION_BITS))
        depth = builder.mul(block, I64(BLOCK))
        codes = panel_words(builder, self._tile.panels[0], depth, builder.add(group, I64(1)))
        return builder.mul(group, self._group_words), codes

    def _sum_block(self, rows: list[Address], codes: list[Address]) -> dict[Cell, Value]:
        builder = self._builder
        sums = dict.fromkeys(self._tile.outputs, INTS(None))
        if BYTE_DOT:
            return self._add_quads(dot_bytes, sums, rows, codes, range(_QUADS))

        zeros = sums
        at_once = _QUADS_IN_16_BITS[self._element]
        for first in range(0, _QUADS, at_once):
            quads = range(first, first + at_once)
            halves = self._add_quads(dot_byte_pairs, zeros, rows, codes, quads)
            sums = {cell: dot_pairs(builder, sums[cell], halves[cell], _ONES) for cell in sums}
        return sums

    def _add_quads(
        self,
        dot: Callable[..., Value],
        sums: dict[Cell, Value],
        rows: list[Address],
        codes: list[Address],
        quads: range,
    ) -> dict[Cell, Value]:
        """The sums, plus the products at these fours of neighbouring depths."""
        builder = self._builder
        sums = dict(sums)
        for quad in quads:
            for panel_index, panel in enumerate(codes):
                weights = load_bytes(builder, panel, quad)
                weights = builder.xor(weights, INTS(self._bias * 0x01010101))

                for row_index, row in enumerate(rows):
                    cell = row_index, panel_index
                    word = builder.load(row.of(I64(VALUES_OFFSET + 4 * quad), I32))
                    sums[cell] = dot(builder, sums[cell], weights, broadcast(builder, word))
        return sums

    def _add_to_totals(
        self,
        totals: dict[Cell, Value],
        sums: dict[Cell, Value],
        rows: list[Address],
        headers: list[Address],
    ) -> None:
        builder = self._builder
        for panel_index, address in enumerate(headers):
            header = Header.load(builder, address, self._bias)
            for row_index, row in enumerate(rows):
                cell = row_index, panel_index
                scale, row_sum = load_scale_and_sum(builder, row)
                before = builder.load(totals[cell])
                after = header.add_sums(builder, before, sums[cell], scale, row_sum)
                builder.store(after, totals[cell])
