"""The register tile, and its form on floats.

A tile is the inner loop of every matrix product, in projections and attention alike: a few rows
times one or two panels, with all sums in registers. A panel is `WIDTH` columns of the right-hand
matrix: `[depth, WIDTH]` of floats, or as `codes` describes. Every output is summed in order
of depth, so its bits do not depend on the tile's shape.
"""

from attrs import frozen
from llvmlite import ir
from numba.core import cgutils

from xllm_cpu.jit.language import ELEMENTS, FLOATS, I8, I16, I32, I64, Address, Builder, Value, call
from xllm_cpu.jit.vectors import fma, load, store
from xllm_cpu.machine import WIDTH

UNROLL = 4
"""The vectors of a panel that one turn of the inner loop reads."""
STREAMS = 2
"""A core draws the most from memory when it reads on and on in this many places at once."""
FULL_PACE = 256
"""The pace of a prefetcher that fetches as much as its tile reads."""

_CACHE_LINE_BYTES = 64
_FOR_READING = I32(0)
_INTO_ALL_LEVELS = I32(3)
_AS_DATA = I32(1)


class Prefetcher:
    """Emits software prefetches from the first `STREAMS` rows of `source`, in step with a tile."""

    def __init__(self, builder: Builder, source: Address, pace: Value) -> None:
        self._builder = builder
        self._source = source
        self._pace = pace
        self._position = cgutils.alloca_once_value(builder, I64(0))

    def move_to(self, elements: Value) -> None:
        """Go to where it would be if the tile had read this many elements."""
        builder = self._builder
        paced = builder.mul(elements, self._pace)
        builder.store(builder.udiv(paced, I64(FULL_PACE * STREAMS)), self._position)

    def advance(self, vectors: int) -> None:
        """The tile is about to read this many vectors: move on by `pace / FULL_PACE` as many."""
        builder = self._builder
        element_bytes = 2 if ELEMENTS[self._source.element] == I16 else 4
        per_stream = vectors * WIDTH // STREAMS
        position = builder.load(self._position)

        for stream in range(STREAMS):
            start = self._source.row(I64(stream)).moved(position)
            for offset in range(0, per_stream, _CACHE_LINE_BYTES // element_bytes):
                line = start.of(I64(offset), I8)
                hints = _FOR_READING, _INTO_ALL_LEVELS, _AS_DATA
                call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *hints)

        paced = builder.mul(self._pace, I64(per_stream))
        step = builder.udiv(builder.add(paced, I64(FULL_PACE - 1)), I64(FULL_PACE))
        builder.store(builder.add(position, step), self._position)


Cell = tuple[int, int]
"""A row and a panel of a tile."""


@frozen(eq=False)
class Tile:
    """The operands of one shape of tile, for which code is being emitted."""

    rows: list[Address]
    panels: list[Address]
    outputs: dict[Cell, Address]
    depth: Value
    accumulate: Value
    """Whether the product is added to the outputs, or replaces them."""
    prefetcher: Prefetcher


def start_totals(builder: Builder, tile: Tile, in_memory: bool = False) -> dict[Cell, Value]:
    """A variable for each output, which starts as zero or as what the product is added to.

    `in_memory` keeps them on the stack, for a tile whose registers are full of integer sums.
    """
    totals = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in tile.outputs}
    for total in totals.values() if in_memory else ():
        builder.asm(ir.FunctionType(ir.VoidType(), [total.type]), "", "r", [total], True)

    with builder.if_then(tile.accumulate):
        for cell, output in tile.outputs.items():
            builder.store(load(builder, output), totals[cell])
    return totals


def finish_totals(builder: Builder, tile: Tile, totals: dict[Cell, Value]) -> None:
    for cell, output in tile.outputs.items():
        store(builder, output, builder.load(totals[cell]))


def emit_float_tile(builder: Builder, tile: Tile) -> None:
    sums = start_totals(builder, tile)

    turns = builder.udiv(tile.depth, I64(UNROLL))
    with cgutils.for_range(builder, turns) as turn:
        tile.prefetcher.advance(UNROLL * len(tile.panels))
        first = builder.mul(turn.index, I64(UNROLL))
        for step in range(UNROLL):
            _add_outer_product(builder, tile, sums, builder.add(first, I64(step)))
    with cgutils.for_range(builder, tile.depth, start=builder.mul(turns, I64(UNROLL))) as rest:
        _add_outer_product(builder, tile, sums, rest.index)

    finish_totals(builder, tile, sums)


def _add_outer_product(builder: Builder, tile: Tile, sums: dict[Cell, Value], k: Value) -> None:
    """Add each row's element `k` times each panel's vector `k`."""
    for panel_index, panel in enumerate(tile.panels):
        weights = load(builder, panel.moved(builder.mul(k, I64(WIDTH))))
        for row_index, row in enumerate(tile.rows):
            total = sums[row_index, panel_index]
            activation = builder.load(row.of(k))
            builder.store(fma(builder, activation, weights, builder.load(total)), total)
