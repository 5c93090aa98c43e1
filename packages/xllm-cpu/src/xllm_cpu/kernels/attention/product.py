"""Both products of attention: a few rows times a matrix whose squares lie anywhere.

Integers' sums are exact, and floats are summed in order of depth. So no output's bits depend on
the other rows.
"""

from typing import NamedTuple

from numba import types
from numba.core import cgutils

from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.dots import dot_pairs
from xllm_cpu.jit.language import (
    FLOATS,
    I32,
    I64,
    INTS,
    Address,
    Builder,
    Pointer,
    Value,
    primitive,
)
from xllm_cpu.jit.pointers import CACHE_LINE_BYTES, at, prefetch, strided
from xllm_cpu.jit.vectors import broadcast, fma, load, store
from xllm_cpu.kernels.attention.squares import depths_per_word, load_vector, vector_type
from xllm_cpu.machine import TILE_ROWS, WIDTH

_VECTORS_PER_TURN = 8


class Matrix(NamedTuple):
    """A right-hand matrix. A panel is a column of squares."""

    base: Pointer
    offsets: Pointer
    """`[panels, squares]`, with these two strides: how far from `base` each square lies."""
    panel_stride: int
    square_stride: int
    panels: int
    depth: int
    scales: Pointer
    """What a column of integers is to be multiplied by."""


class Upcoming(NamedTuple):
    """Squares to prefetch, at an even pace, so that memory stays busy beside the arithmetic."""

    base: Pointer
    offsets: Pointer
    squares: int
    tiles: int
    """One is fetched for so many that are multiplied."""


class _Tile:
    """Emits the product of some rows and one panel, with all sums in registers."""

    def __init__(self, builder: Builder, rows: int, element: str) -> None:
        self._builder = builder
        self._word_depths = depths_per_word(element)
        self._has_integers = self._word_depths > 1
        self._turn_depths = _VECTORS_PER_TURN * self._word_depths

        zeros = INTS(None) if self._has_integers else FLOATS(None)
        self._sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(rows)]

    def add_square(
        self, x: Address, square: Address, depth: Value, upcoming: Address, fetches: Value
    ) -> None:
        builder = self._builder
        turn_bytes = self._turn_depths * WIDTH * square.element_bytes
        line_elements = CACHE_LINE_BYTES // square.element_bytes
        # Stale floats may be NaN, so those stop at the exact depth. Integers may run on.
        in_turns = builder.and_(depth, I64(-self._turn_depths))
        if self._has_integers:
            in_turns = I64(WIDTH)

        with cgutils.for_range_slice(builder, I64(0), in_turns, I64(self._turn_depths)) as (
            first,
            _,
        ):
            offset = builder.mul(first, I64(WIDTH))
            with builder.if_then(fetches):
                start = upcoming.moved(offset)
                for line in range(ceil_div(turn_bytes, CACHE_LINE_BYTES)):
                    prefetch(builder, start.moved(I64(line * line_elements)))

            for step in range(0, self._turn_depths, self._word_depths):
                vector = load_vector(builder, square.moved(offset).moved(I64(step * WIDTH)))
                self._add_vector(x.moved(first).moved(I64(step)), vector)

        if not self._has_integers:
            with cgutils.for_range(builder, depth, start=in_turns) as rest:
                vector = load_vector(builder, square.moved(builder.mul(rest.index, I64(WIDTH))))
                self._add_vector(x.moved(rest.index), vector)

    def _add_vector(self, x: Address, vector: Value) -> None:
        builder = self._builder
        for row, total in enumerate(self._sums):
            before = builder.load(total)
            if self._has_integers:
                pair = builder.load(x.of(I64(row * WIDTH), I32))
                pairs = builder.bitcast(broadcast(builder, pair), vector_type("int16"))
                builder.store(dot_pairs(builder, before, vector, pairs), total)
            else:
                factor = builder.load(x.of(I64(row * WIDTH)))
                builder.store(fma(builder, factor, vector, before), total)

    def finish(self, out: Address, scales: Address) -> None:
        builder = self._builder
        column_scales = load(builder, scales)
        for row, total in enumerate(self._sums):
            sums = builder.load(total)
            if self._has_integers:
                sums = builder.fmul(builder.sitofp(sums, FLOATS), column_scales)
            store(builder, out.row(I64(row)), sums)


@primitive(types.void)
def _run_tile(
    builder: Builder,
    rows: Value,
    out: Address,
    x: Address,
    base: Address,
    offsets: Address,
    depth: Value,
    scales: Address,
    upcoming_offsets: Address,
    upcoming_base: Address,
    upcoming_count: Value,
) -> None:
    """Jump to the code of the tile that has so many rows."""

    def emit_tile(row_count: int) -> None:
        tile = _Tile(builder, row_count, base.element)
        with cgutils.for_range_slice(builder, I64(0), depth, I64(WIDTH)) as (done, index):
            left = builder.sub(depth, done)
            own_depth = builder.select(builder.icmp_signed("<", left, I64(WIDTH)), left, I64(WIDTH))
            square = base.moved(builder.load(offsets.row(index).of(I64(0))))
            upcoming = upcoming_base.moved(builder.load(upcoming_offsets.of(index)))
            fetches = builder.icmp_signed("<", index, upcoming_count)
            tile.add_square(x.row(index), square, own_depth, upcoming, fetches)
        tile.finish(out, scales)

    done = builder.append_basic_block()
    switch = builder.switch(rows, done)
    for row_count in range(1, TILE_ROWS + 1):
        case = builder.append_basic_block()
        switch.add_case(I64(row_count), case)
        builder.position_at_end(case)
        emit_tile(row_count)
        builder.branch(done)
    builder.position_at_end(done)


@function
def multiply(out: Pointer, x: Pointer, rows: int, matrix: Matrix, upcoming: Upcoming) -> Upcoming:
    """`out[:rows] = x[:rows] @ matrix`, for at most `TILE_ROWS` rows.

    `x` is `[squares, rows, WIDTH]`, of 16-bit integers if the matrix has integers. Returns
    the upcoming squares that are left.
    """
    squares = ceil_div(matrix.depth, WIDTH)
    pace = ceil_div(squares, upcoming.tiles)
    fetched = 0
    for panel in range(matrix.panels):
        to_fetch = min(pace, upcoming.squares - fetched)
        _run_tile(
            rows,
            out + panel * WIDTH,
            x,
            matrix.base,
            strided(matrix.offsets + panel * matrix.panel_stride, matrix.square_stride),
            matrix.depth,
            matrix.scales + panel * WIDTH,
            upcoming.offsets + fetched,
            upcoming.base,
            to_fetch,
        )
        fetched += to_fetch

    left = upcoming.squares - fetched
    return Upcoming(upcoming.base, upcoming.offsets + fetched, left, upcoming.tiles)


@function
def multiply_panel(
    out: Pointer,
    x: Pointer,
    rows: int,
    base: Pointer,
    offsets: Pointer,
    depth: int,
    scales: Pointer,
) -> None:
    """As `multiply`, for any number of rows and a matrix of one panel, which is in the cache."""
    for row in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - row)
        tile = x + row * WIDTH
        _run_tile(height, at(out, row), tile, base, offsets, depth, scales, offsets, base, 0)
