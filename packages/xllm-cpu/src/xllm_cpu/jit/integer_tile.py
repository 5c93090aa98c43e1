"""The register tile on 16-bit integers, of which x86 multiplies twice as many as of floats.

Both operands are cut into groups along the depth, and each group has a scale.

A row of activations holds, for each group, a float32 scale, then the integers, two to a 32-bit
word, and then their sum as a float32. `codes` describes the panels.
"""

from llvmlite import ir
from numba.core import cgutils

from xllm_cpu.jit.codes import CODE_BITS, Header, load_pairs, panel_words
from xllm_cpu.jit.dots import dot_pairs
from xllm_cpu.jit.language import (
    F32,
    I16,
    I64,
    INTS,
    VECTOR,
    Address,
    Builder,
    Value,
    primitive,
)
from xllm_cpu.jit.tiles import UNROLL, Cell, Tile, finish_totals, start_totals
from xllm_cpu.jit.vectors import ROUNDER, broadcast, splat
from xllm_cpu.machine import WIDTH

LONGEST_GROUP = 256


@primitive(VECTOR)
def store_rounded(builder: Builder, target: Address, x: Value) -> Value:
    """Store the nearest 16-bit integers, and return them as floats."""
    rounder = splat(builder, F32(ROUNDER))
    rounded = builder.fadd(x, rounder)
    integers = builder.trunc(builder.bitcast(rounded, INTS), ir.VectorType(I16, WIDTH))
    builder.store(integers, target.of(I64(0), integers.type), align=4)
    return builder.fsub(rounded, rounder)


def row_group_words(builder: Builder, group_size: Value) -> Value:
    """The words that a group takes in a row of activations, with its scale and its sum."""
    return builder.add(builder.udiv(group_size, I64(2)), I64(2))


class IntegerTile:
    """Emits a tile on integers. A group's sum is exact, and the groups are added in order.

    A group is a whole number of turns of the inner loop.
    """

    def __init__(self, builder: Builder, tile: Tile, group_size: Value) -> None:
        self._builder = builder
        self._tile = tile
        self._pairs_per_turn = UNROLL * 16 // CODE_BITS[tile.panels[0].element]
        self._sums = {cell: cgutils.alloca_once(builder, INTS) for cell in tile.outputs}

        self._groups = builder.udiv(tile.depth, group_size)
        self._turns = builder.udiv(group_size, I64(2 * self._pairs_per_turn))
        self._row_words = row_group_words(builder, group_size)
        self._panel_words = panel_words(builder, tile.panels[0], group_size, I64(1))

    def emit(self) -> None:
        builder = self._builder
        tile = self._tile
        totals = start_totals(builder, tile, in_memory=True)

        with cgutils.for_range(builder, self._groups) as group:
            row_offset = builder.mul(group.index, self._row_words)
            panel_offset = builder.mul(group.index, self._panel_words)
            rows = [row.moved(row_offset) for row in tile.rows]
            panels = [panel.moved(panel_offset) for panel in tile.panels]
            self._sum_group(rows, panels)
            self._add_to_totals(totals, rows, panels)

        finish_totals(builder, tile, totals)

    def _sum_group(self, rows: list[Address], panels: list[Address]) -> None:
        builder = self._builder
        for total in self._sums.values():
            builder.store(INTS(None), total)

        self._tile.prefetcher.advance(len(panels))  # for the headers
        with cgutils.for_range(builder, self._turns) as turn:
            self._tile.prefetcher.advance(UNROLL * len(panels))
            # Both offsets skip the group's scale or headers.
            row_offset = builder.add(builder.mul(turn.index, I64(self._pairs_per_turn)), I64(1))
            depth = builder.mul(turn.index, I64(2 * self._pairs_per_turn))
            code_offset = panel_words(builder, panels[0], depth, I64(1))
            words = [row.moved(row_offset) for row in rows]
            codes = [panel.moved(code_offset) for panel in panels]
            for pair in range(self._pairs_per_turn):
                self._add_pair(words, codes, pair)

    def _add_pair(self, rows: list[Address], codes: list[Address], pair: int) -> None:
        """Add the products at two neighbouring depths."""
        builder = self._builder
        for panel_index, panel in enumerate(codes):
            weights = load_pairs(builder, panel, pair)
            for row_index, row in enumerate(rows):
                total = self._sums[row_index, panel_index]
                activations = broadcast(builder, builder.load(row.of(I64(pair))))
                builder.store(dot_pairs(builder, builder.load(total), weights, activations), total)

    def _add_to_totals(
        self, totals: dict[Cell, Value], rows: list[Address], panels: list[Address]
    ) -> None:
        builder = self._builder
        last_word = builder.sub(self._row_words, I64(1))
        for panel_index, panel in enumerate(panels):
            header = Header.load(builder, panel)
            for row_index, row in enumerate(rows):
                sums = builder.load(self._sums[row_index, panel_index])
                scale = builder.load(row.of(I64(0), F32))
                row_sum = builder.load(row.of(last_word, F32))

                total = totals[row_index, panel_index]
                before = builder.load(total)
                builder.store(header.add_sums(builder, before, sums, scale, row_sum), total)
