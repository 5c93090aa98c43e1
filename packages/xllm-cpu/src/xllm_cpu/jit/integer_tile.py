"""The register tile on 16-bit integers, of which x86 multiplies twice as many as of floats.

Both operands are cut into groups along the depth, and each group has a scale.

A row of activations holds, for each group, a float32 scale and then the integers, two to a 32-bit
word. After the last group comes each group's sum, as a float32.

A panel of weights holds, for each group, a vector of headers and then vectors of words. A header is
a float32 scale whose low byte is the zero point. Each half of a word has one code of 16 bits, two
of 8 or four of 4: the low half those of even depths, and the high half those of odd ones.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm_cpu.jit.language import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    VECTOR,
    Address,
    Builder,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.tiles import UNROLL, Tile
from xllm_cpu.jit.vectors import (
    ROUNDER,
    broadcast,
    concatenate,
    fma,
    load,
    select_lanes,
    splat,
    store,
)
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH

CODE_BITS = {"fixed16": 16, "fixed8": 8, "fixed4": 4}
ZERO_POINT_MASK = 0xFF
"""The zero point's bits in a header. The others are the scale's."""

_HALF_WORDS = ir.VectorType(I16, 2 * WIDTH)


@primitive(types.int64)
def code_bits(builder: Builder, panels: Address) -> Value:
    """The bits in a weight's code, or 0 if the panels hold floats."""
    return I64(CODE_BITS.get(panels.element, 0))


@primitive(VECTOR)
def store_rounded(builder: Builder, target: Address, x: Value) -> Value:
    """Store the nearest 16-bit integers, and return them as floats."""
    rounder = splat(builder, F32(ROUNDER))
    rounded = builder.fadd(x, rounder)
    integers = builder.trunc(builder.bitcast(rounded, INTS), ir.VectorType(I16, WIDTH))
    builder.store(integers, target.of(I64(0), integers.type), align=4)
    return builder.fsub(rounded, rounder)


class IntegerTile:
    """Emits a tile on integers. A group's sum is exact, and the groups are added in order.

    A group is a whole number of turns of the inner loop.
    """

    def __init__(self, builder: Builder, tile: Tile, group_size: Value) -> None:
        self._builder = builder
        self._tile = tile
        self._bits = CODE_BITS[tile.panels[0].element]
        self._pairs_per_word = 16 // self._bits
        self._sums = {cell: cgutils.alloca_once(builder, INTS) for cell in tile.outputs}

        self._groups = builder.udiv(tile.depth, group_size)
        self._turns = builder.udiv(group_size, I64(2 * self._pairs_per_word * UNROLL))
        # The words that a group takes in a row and in a panel, with its scale or its headers.
        self._row_words = builder.add(builder.udiv(group_size, I64(2)), I64(1))
        self._panel_words = builder.add(builder.mul(self._turns, I64(UNROLL * WIDTH)), I64(WIDTH))

    def emit(self) -> None:
        builder = self._builder
        tile = self._tile
        with builder.if_then(builder.not_(tile.accumulate)):
            for output in tile.outputs.values():
                store(builder, output, FLOATS(None))

        with cgutils.for_range(builder, self._groups) as group:
            row_offset = builder.mul(group.index, self._row_words)
            panel_offset = builder.mul(group.index, self._panel_words)
            rows = [row.moved(row_offset) for row in tile.rows]
            panels = [panel.moved(panel_offset) for panel in tile.panels]
            self._sum_group(rows, panels)
            self._add_to_outputs(rows, panels, group.index)

    def _sum_group(self, rows: list[Address], panels: list[Address]) -> None:
        builder = self._builder
        for total in self._sums.values():
            builder.store(INTS(None), total)

        self._tile.prefetcher.advance(len(panels))  # for the headers
        with cgutils.for_range(builder, self._turns) as turn:
            self._tile.prefetcher.advance(UNROLL * len(panels))
            first_word = builder.mul(turn.index, I64(UNROLL))
            for step in range(UNROLL):
                word = builder.add(first_word, I64(step))
                for pair in range(self._pairs_per_word):
                    self._add_pair(rows, panels, word, pair)

    def _add_pair(self, rows: list[Address], panels: list[Address], word: Value, pair: int) -> None:
        """Add the products at two neighbouring depths: the `pair`th of the panels' `word`th."""
        builder = self._builder
        # Both offsets skip the group's scale or headers.
        row_offset = builder.add(builder.mul(word, I64(self._pairs_per_word)), I64(pair + 1))
        panel_offset = builder.mul(builder.add(word, I64(1)), I64(WIDTH))

        for panel_index, panel in enumerate(panels):
            codes = builder.load(panel.of(panel_offset, _HALF_WORDS), align=4)
            if self._bits < 16:
                shifted = builder.lshr(codes, _HALF_WORDS(pair * self._bits))
                codes = builder.and_(shifted, _HALF_WORDS((1 << self._bits) - 1))

            for row_index, row in enumerate(rows):
                total = self._sums[row_index, panel_index]
                repeated = broadcast(builder, builder.load(row.of(row_offset)))
                activations = builder.bitcast(repeated, _HALF_WORDS)
                builder.store(_dot_pairs(builder, builder.load(total), codes, activations), total)

    def _add_to_outputs(self, rows: list[Address], panels: list[Address], group: Value) -> None:
        """Scale the group's sums back to floats, less the zero points' share."""
        builder = self._builder
        for panel_index, panel in enumerate(panels):
            headers = builder.load(panel.of(I64(0), INTS), align=4)
            weight_scales = builder.bitcast(builder.and_(headers, INTS(~ZERO_POINT_MASK)), FLOATS)
            zero_points = builder.sitofp(builder.and_(headers, INTS(ZERO_POINT_MASK)), FLOATS)

            for row_index, row in enumerate(rows):
                sums = builder.sitofp(builder.load(self._sums[row_index, panel_index]), FLOATS)
                row_scale = builder.load(row.of(I64(0), F32))
                value = builder.fmul(sums, splat(builder, row_scale))
                if self._bits < 16:
                    row_sum = self._sum_of_activations(row_index, group)
                    value = fma(builder, builder.fneg(zero_points), row_sum, value)

                output = self._tile.outputs[row_index, panel_index]
                store(builder, output, fma(builder, value, weight_scales, load(builder, output)))

    def _sum_of_activations(self, row_index: int, group: Value) -> Value:
        builder = self._builder
        first_sum = builder.mul(self._groups, self._row_words)
        return builder.load(self._tile.rows[row_index].of(builder.add(first_sum, group), F32))


def _dot_pairs(builder: Builder, total: Value, x: Value, y: Value) -> Value:
    """Add to each word of `total` the product of the low halves and that of the high ones."""
    if PAIR_PRODUCT is None:
        wide = ir.VectorType(I32, 2 * WIDTH)
        products = builder.mul(builder.sext(x, wide), builder.sext(y, wide))
        even = select_lanes(builder, products, range(0, 2 * WIDTH, 2))
        odd = select_lanes(builder, products, range(1, 2 * WIDTH, 2))
        return builder.add(total, builder.add(even, odd))

    register = ir.VectorType(I32, PAIR_PRODUCT.words)
    registers = []
    for start in range(0, WIDTH, PAIR_PRODUCT.words):
        stop = start + PAIR_PRODUCT.words
        operands = [select_lanes(builder, each, range(2 * start, 2 * stop)) for each in (x, y)]
        before = select_lanes(builder, total, range(start, stop))
        products = call(builder, PAIR_PRODUCT.intrinsic, register, *operands)
        registers.append(_opaque(builder, builder.add(before, products)))

    while len(registers) > 1:
        neighbours = zip(registers[::2], registers[1::2], strict=True)
        registers = [concatenate(builder, low, high) for low, high in neighbours]
    return registers[0]


def _opaque(builder: Builder, register: Value) -> Value:
    """A sum behind empty assembly, or LLVM would regroup the additions and run out of registers."""
    prototype = ir.FunctionType(register.type, [register.type])
    return builder.asm(prototype, "", "=v,0", [register], side_effect=True)
