"""The matrix product that kernels call, made of register tiles."""

from typing import NamedTuple

from numba import types

from xllm_cpu.jit.byte_tile import ByteTile
from xllm_cpu.jit.codes import CODE_BITS, panel_size
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.integer_tile import IntegerTile
from xllm_cpu.jit.language import I64, Address, Builder, Pointer, Value, primitive
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.tiles import FULL_PACE, STREAMS, Prefetcher, Tile, emit_float_tile
from xllm_cpu.machine import TILE_ROWS

FEW_ROWS = 3
"""A tile of at most this many rows takes several panels, to have enough sums in flight."""
_TILE_PANELS = tuple(STREAMS if rows <= FEW_ROWS else 1 for rows in range(TILE_ROWS + 1))


class Shape(NamedTuple):
    """The sizes of a product's right-hand matrix."""

    panels: int
    output_stride: int
    """How far apart the outputs of neighbouring panels lie."""
    depth: int
    group_size: int
    """0 for panels of floats."""


@primitive(types.void)
def _run_tile(
    builder: Builder,
    height: Value,
    span: Value,
    out: Address,
    x: Address,
    panels: Address,
    shape: Value,
    accumulate: Value,
    upcoming: Address,
    pace: Value,
) -> None:
    """Jump to the code of the tile that has `height` rows and `span` panels."""
    sizes = Shape(*(builder.extract_value(shape, field) for field in range(len(Shape._fields))))

    def emit_tile(row_count: int, panel_count: int) -> None:
        outputs = {
            (row, panel): out.row(I64(row)).moved(builder.mul(I64(panel), sizes.output_stride))
            for row in range(row_count)
            for panel in range(panel_count)
        }
        tile = Tile(
            rows=[x.row(I64(row)) for row in range(row_count)],
            panels=[panels.row(I64(panel)) for panel in range(panel_count)],
            outputs=outputs,
            depth=sizes.depth,
            accumulate=accumulate,
            prefetcher=Prefetcher(builder, upcoming, pace),
        )
        if x.element == "uint8":
            ByteTile(builder, tile, sizes.group_size).emit()
        elif panels.element in CODE_BITS:
            IntegerTile(builder, tile, sizes.group_size).emit()
        else:
            emit_float_tile(builder, tile)

    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(span, I64(TILE_ROWS)), height), done)
    for row_count in range(1, TILE_ROWS + 1):
        for panel_count in sorted({1, _TILE_PANELS[row_count]}):
            case = builder.append_basic_block()
            switch.add_case(I64(panel_count * TILE_ROWS + row_count), case)
            builder.position_at_end(case)
            emit_tile(row_count, panel_count)
            builder.branch(done)
    builder.position_at_end(done)


@function
def matmul(
    out: Pointer,
    x: Pointer,
    rows: int,
    panels: Pointer,
    shape: Shape,
    accumulate: bool,
    upcoming: Pointer,
) -> None:
    """`out[:rows] = x[:rows, :depth] @ panels`, or `+=`. Each row of `panels` is a panel.

    Meanwhile as much as it reads of `panels` is prefetched from the first `STREAMS` rows of
    `upcoming`, at an even pace, so that memory stays busy while the arithmetic runs.
    """
    size = panel_size(panels, shape.depth, shape.group_size)
    row_blocks = ceil_div(rows, TILE_ROWS)
    pace = ceil_div(FULL_PACE, row_blocks)

    row = 0
    for row_block in range(row_blocks):
        height = (rows - row) // (row_blocks - row_block)  # all blocks are about as high
        panel = 0
        while panel < shape.panels:
            span = _TILE_PANELS[height]
            if panel + span > shape.panels:
                span = 1
            read_so_far = (row_block * shape.panels + panel) * size
            ahead = upcoming + read_so_far * pace // (FULL_PACE * STREAMS)
            target = at(out, row) + panel * shape.output_stride
            _run_tile(
                height, span, target, at(x, row), at(panels, panel), shape, accumulate, ahead, pace
            )
            panel += span
        row += height
