"""The register tile: the inner loop of every matrix product, in projections and attention alike.

The right-hand matrix is packed in panels of `WIDTH` columns: `[depth, WIDTH]` of floats, or as `fixed`
describes. Every output is summed in order of depth, so its bits do not depend on the tile's shape.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.fixed import BITS, ROUND, bits_of, fixed_tile
from xllm_cpu.jit.language import (
    ELEMENTS,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    Address,
    Builder,
    Pointer,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load, store
from xllm_cpu.machine import TILE_ROWS, WIDTH

_LINE = 64
STREAMS = 2  # a core draws the most from memory when it reads on and on in a few places at once
# A tile of few rows takes several panels, to have enough independent sums in flight.
SIDE_BY_SIDE_ROWS = 3
_PANELS = tuple(STREAMS if rows <= SIDE_BY_SIDE_ROWS else 1 for rows in range(TILE_ROWS + 1))


def _prefetcher(b: Builder, ahead: Address, share: Value) -> Callable[[int], None]:
    """Told how many vectors the tile is about to read, it fetches the next `share / 256` of as many."""
    done, per_line = (
        cgutils.alloca_once_value(b, I64(0)),
        _LINE // (2 if ELEMENTS[ahead.element] == I16 else 4),
    )

    def prefetch(vectors: int) -> None:
        stretch = vectors * WIDTH // STREAMS
        for stream in range(STREAMS):
            start = ahead.moved(b.add(b.mul(I64(stream), ahead.stride), b.load(done)))
            for offset in range(0, stretch, per_line):
                call(
                    b,
                    "llvm.prefetch.p0",
                    ir.VoidType(),
                    start.of(I64(offset), I8),
                    I32(0),
                    I32(3),
                    I32(1),
                )
        b.store(
            b.add(b.load(done), b.udiv(b.add(b.mul(share, I64(stretch)), I64(255)), I64(256))), done
        )

    return prefetch


def _float_tile(
    b: Builder,
    outputs: list[list[Address]],
    inputs: list[Address],
    weights: list[Address],
    depth: Value,
    add: Value,
    prefetch: Callable[[int], None],
) -> None:
    sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in weights] for _ in inputs]
    cells = [cell for pair in zip(outputs, sums, strict=True) for cell in zip(*pair, strict=True)]
    with b.if_then(add):
        for output, total in cells:
            b.store(load(b, output), total)

    def multiply(k: Value) -> None:
        for p, panel in enumerate(weights):
            columns = load(b, panel.moved(b.mul(k, I64(WIDTH))))
            for row, row_sums in zip(inputs, sums, strict=True):
                b.store(fma(b, b.load(row.of(k)), columns, b.load(row_sums[p])), row_sums[p])

    rounds = b.udiv(depth, I64(ROUND))
    with cgutils.for_range(b, rounds) as loop:
        prefetch(ROUND * len(weights))
        for k in range(ROUND):
            multiply(b.add(b.mul(loop.index, I64(ROUND)), I64(k)))
    with cgutils.for_range(b, depth, start=b.mul(rounds, I64(ROUND))) as loop:
        multiply(loop.index)
    for output, total in cells:
        store(b, output, b.load(total))


@primitive(types.void)
def _tile(
    b: Builder, rows: Value, panels: Value, out: Address, x: Address, w: Address, *rest: Value
) -> None:
    """Jump to the code for this shape."""
    apart, depth, group, add, ahead, share = rest
    done = b.append_basic_block()
    switch = b.switch(b.add(b.mul(panels, I64(TILE_ROWS)), rows), done)
    for height in range(1, TILE_ROWS + 1):
        for span in {1, _PANELS[height]}:
            case = b.append_basic_block()
            switch.add_case(I64(span * TILE_ROWS + height), case)
            b.position_at_end(case)
            outputs = [
                [out.row(r).moved(b.mul(I64(p), apart)) for p in range(span)] for r in range(height)
            ]
            operands = (
                outputs,
                list(map(x.row, range(height))),
                list(map(w.row, range(span))),
                depth,
            )
            if w.element in BITS:
                with b.if_then(b.not_(add)):
                    for output in (output for row in outputs for output in row):
                        store(b, output, FLOATS(None))
                fixed_tile(b, *operands, group, _prefetcher(b, ahead, share))
            else:
                _float_tile(b, *operands, add, _prefetcher(b, ahead, share))
            b.branch(done)
    b.position_at_end(done)


@function
def product(
    out: Pointer, x: Pointer, rows: int, w: Pointer, shape: Any, add: bool, ahead: Pointer
) -> None:
    """`out[:rows] = x[:rows, :depth] @ w`, or `+=`. A row of `w` is a panel.

    `shape` is the panels, how far apart their outputs lie, the depth, and the group if they are integers.
    Meanwhile as much as it reads of `w` is prefetched from the first `STREAMS` rows of `ahead`, at an even pace,
    so that memory stays busy while the arithmetic runs.
    """
    panels, apart, depth, group = shape
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    row, share = 0, (256 + tiles - 1) // tiles
    size = (depth * bits_of(w) // 32 + depth // group if bits_of(w) else depth) * WIDTH
    for tile in range(tiles):
        height = (rows - row) // (tiles - tile)
        panel = 0
        while panel < panels:
            span = _PANELS[height] if panel + _PANELS[height] <= panels else 1
            fetch = ahead + (tile * panels + panel) * size * share // (256 * STREAMS)
            target = at(out, row) + panel * apart
            _tile(
                height,
                span,
                target,
                at(x, row),
                at(w, panel),
                apart,
                depth,
                group,
                add,
                fetch,
                share,
            )
            panel += span
        row += height
