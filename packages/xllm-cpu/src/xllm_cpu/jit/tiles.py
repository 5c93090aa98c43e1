"""The register tile: the inner loop of every matrix product, in projections and attention alike.

The right-hand matrix is packed in panels of `WIDTH` columns, each `[depth, WIDTH]`. Every output is
one chain of fused multiply-adds in order of depth, so its bits do not depend on the tile's shape.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import FLOATS, I8, I32, I64, Address, Builder, Pointer, Value, call, primitive
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.jit.vectors import fma, load, store
from xllm_cpu.machine import TILE_ROWS, WIDTH

_LINE = 64
_UNROLL = 4
_STREAMS = 4  # a core draws more from memory when it reads in several places at once
# A tile of few rows takes several panels, to have enough independent sums in flight.
_PANELS = tuple(4 if rows <= 1 else 2 if rows <= 3 else 1 for rows in range(TILE_ROWS + 1))


def _emit(
    b: Builder,
    rows: int,
    panels: int,
    out: Address,
    x: Address,
    w: Address,
    depth: Value,
    add: Value,
    ahead: Address,
    share: Value,
) -> None:
    outputs = [
        [out.moved(b.add(b.mul(I64(r), out.stride), I64(p * WIDTH))) for p in range(panels)] for r in range(rows)
    ]
    sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(panels)] for _ in range(rows)]
    cells = [cell for pair in zip(outputs, sums, strict=True) for cell in zip(*pair, strict=True)]
    inputs = [x.moved(b.mul(I64(r), x.stride)) for r in range(rows)]
    weights = [w.moved(b.mul(I64(p), w.stride)) for p in range(panels)]
    with b.if_then(add):
        for output, total in cells:
            b.store(load(b, output), total)

    def multiply(k: Value) -> None:
        for p, panel in enumerate(weights):
            columns = load(b, panel.moved(b.mul(k, I64(WIDTH))))
            for row, row_sums in zip(inputs, sums, strict=True):
                b.store(fma(b, b.load(row.of(k)), columns, b.load(row_sums[p])), row_sums[p])

    per_line = _LINE // (4 if w.element == "float32" else 2)
    stretch = _UNROLL * panels * WIDTH // _STREAMS
    pace = b.udiv(b.add(b.mul(share, I64(stretch)), I64(255)), I64(256))
    rounds = b.udiv(depth, I64(_UNROLL))
    with cgutils.for_range(b, rounds) as loop:
        for stream in range(_STREAMS):
            start = ahead.moved(b.add(b.mul(I64(stream), ahead.stride), b.mul(loop.index, pace)))
            for offset in range(0, stretch, per_line):
                call(b, "llvm.prefetch.p0", ir.VoidType(), start.of(I64(offset), I8), I32(0), I32(3), I32(1))
        for k in range(_UNROLL):
            multiply(b.add(b.mul(loop.index, I64(_UNROLL)), I64(k)))
    with cgutils.for_range(b, depth, start=b.mul(rounds, I64(_UNROLL))) as loop:
        multiply(loop.index)
    for output, total in cells:
        store(b, output, b.load(total))


@primitive(types.void)
def _tile(b: Builder, rows: Value, panels: Value, *operands: Value) -> None:
    """Jump to the code for this shape."""
    done = b.append_basic_block()
    switch = b.switch(b.add(b.mul(panels, I64(TILE_ROWS)), rows), done)
    for height in range(1, TILE_ROWS + 1):
        for span in {1, _PANELS[height]}:
            case = b.append_basic_block()
            switch.add_case(I64(span * TILE_ROWS + height), case)
            b.position_at_end(case)
            _emit(b, height, span, *operands)
            b.branch(done)
    b.position_at_end(done)


@function
def product(
    out: Pointer, x: Pointer, rows: int, w: Pointer, panels: int, depth: int, add: bool, ahead: Pointer
) -> None:
    """`out[:rows, :panels * WIDTH] = x[:rows, :depth] @ w`, or `+=`. A row of `w` is a panel.

    Meanwhile as much as it reads of `w` is prefetched from `ahead`, at an even pace, so that memory
    stays busy while the arithmetic runs.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    share = (256 + tiles - 1) // tiles
    row, ahead = 0, strided(ahead, panels * depth * WIDTH // _STREAMS)
    for tile in range(tiles):
        height = (rows - row) // (tiles - tile)
        panel = 0
        while panel < panels:
            span = _PANELS[height] if panel + _PANELS[height] <= panels else 1
            fetch = ahead + (tile * panels + panel) * depth * WIDTH * share // (256 * _STREAMS)
            _tile(height, span, at(out, row) + panel * WIDTH, at(x, row), at(w, panel), depth, add, fetch, share)
            panel += span
        row += height
