"""Integer products of 16 rows at a time on Intel's AMX, with the bits of the register tiles.

AMX multiplies bytes. So a panel is first unpacked into planes of bytes, once for all rows, and a
16-bit integer counts as a signed high byte and an unsigned low one. The integer sums are exact, and
are scaled back as the register tiles scale theirs.
"""

import ctypes
import sys
from functools import cache

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm_cpu.jit.byte_tile import BLOCK, BLOCK_BYTES, VALUES_OFFSET, load_scale_and_sum
from xllm_cpu.jit.codes import (
    CODE_BITS,
    Header,
    in_byte_order,
    load_bytes,
    load_pairs,
    panel_size,
    panel_words,
)
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.integer_tile import LONGEST_GROUP, row_group_words
from xllm_cpu.jit.language import (
    F32,
    I8,
    I16,
    I64,
    INTS,
    Address,
    Builder,
    Pointer,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.matmul import Shape
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.tiles import FULL_PACE, STREAMS, Prefetcher, Tile, finish_totals, start_totals
from xllm_cpu.machine import HAS_AMX, WIDTH

ROWS = 16
MOST_DEPTH = 1024
"""Of one product. The unpacked panel lies on the stack."""

_COLUMNS = 16
_LONGEST_STEP = 64  # the bytes in a row of an AMX register
_VECTOR_BYTES = 4 * WIDTH
_LOW_BYTES = 0x00FF00FF

# AMX's eight registers: the first of those for sums, for activations and for weights.
_SUMS = 0
_ACTIVATIONS = 4
_WEIGHTS = 6
_REGISTERS = 8

# The bytes that configure them.
_CONFIG_BYTES = 64
_PALETTE = 1
_ROW_BYTES_OFFSET = 16
_ROW_COUNTS_OFFSET = 48

_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


@cache
def is_permitted() -> bool:
    """Whether the processor has AMX, and Linux grants this process the state of its registers."""
    if not HAS_AMX or sys.platform != "linux":
        return False
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def _instruction(builder: Builder, name: str, *operands: Value) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _configure(builder: Builder, step: Value) -> None:
    """Shape the registers for products that are `step` bytes deep."""
    config = _stack_bytes(builder, _CONFIG_BYTES)
    cgutils.memset(builder, config, I64(_CONFIG_BYTES), 0)
    builder.store(I8(_PALETTE), config)

    for register in range(_REGISTERS):
        holds_activations = _ACTIVATIONS <= register < _WEIGHTS
        row_bytes = step if holds_activations else I64(4 * _COLUMNS)
        row_count = builder.udiv(step, I64(4)) if register >= _WEIGHTS else I64(ROWS)

        row_bytes_field = _moved(builder, config, I64(_ROW_BYTES_OFFSET + 2 * register), I16)
        builder.store(builder.trunc(row_bytes, I16), row_bytes_field)
        row_count_field = _moved(builder, config, I64(_ROW_COUNTS_OFFSET + register))
        builder.store(builder.trunc(row_count, I8), row_count_field)
    _instruction(builder, "ldtilecfg", config)


def _stack_bytes(builder: Builder, count: int) -> Value:
    with builder.goto_entry_block():
        memory = builder.alloca(I8, size=count)
    memory.align = _VECTOR_BYTES
    return memory


def _moved(builder: Builder, memory: Value, offset: Value, kind: ir.Type = I8) -> Value:
    return builder.bitcast(builder.gep(memory, [offset]), kind.as_pointer())


class _Panel:
    """Emits the product of one panel with tiles of `ROWS` rows.

    A block is the depth that an integer sum spans: a group, or with rows of bytes their block.
    """

    def __init__(self, builder: Builder, x: Address, panel: Address, group_size: Value) -> None:
        self._builder = builder
        self._panel = panel
        self._group_size = group_size
        self._bits = CODE_BITS[panel.element]
        self._is_split = x.element != "uint8"
        planes = 2 if self._is_split else 1  # the low bytes come first

        self._block = group_size if self._is_split else I64(BLOCK)
        is_long = builder.icmp_unsigned("==", builder.urem(self._block, I64(_LONGEST_STEP)), I64(0))
        self.step = builder.select(is_long, I64(_LONGEST_STEP), I64(BLOCK))

        self._weights = [_stack_bytes(builder, MOST_DEPTH * WIDTH) for _ in range(planes)]
        self._activations = [_stack_bytes(builder, ROWS * LONGEST_GROUP) for _ in range(planes)]
        self._sums = [_stack_bytes(builder, ROWS * _VECTOR_BYTES) for _ in range(2 * planes - 1)]

    def unpack(self, depth: Value) -> None:
        builder = self._builder
        with cgutils.for_range(builder, builder.udiv(depth, I64(BLOCK))) as block:
            k = builder.mul(block.index, I64(BLOCK))
            headers = builder.add(builder.udiv(k, self._group_size), I64(1))
            codes = self._panel_at(k, headers)
            for quad in range(BLOCK // 4):
                offset = builder.mul(builder.add(k, I64(4 * quad)), I64(WIDTH))
                for plane, vector in zip(self._weights, self._planes_of(codes, quad), strict=True):
                    builder.store(vector, _moved(builder, plane, offset, INTS))

    def _panel_at(self, k: Value, headers: Value) -> Address:
        """What follows the codes of depths up to `k`, and so many groups' headers."""
        return self._panel.moved(panel_words(self._builder, self._panel, k, headers))

    def _planes_of(self, codes: Address, quad: int) -> list[Value]:
        builder = self._builder
        if not self._is_split:
            return [load_bytes(builder, codes, quad)]

        pairs = [load_pairs(builder, codes, 2 * quad + i) for i in range(2)]
        planes = []
        for shift in (0, 8):
            first, second = (
                builder.and_(builder.lshr(each, INTS(shift)), INTS(_LOW_BYTES)) for each in pairs
            )
            planes.append(builder.or_(first, builder.shl(second, INTS(8))))
        return planes

    def multiply(self, tile: Tile) -> None:
        builder = self._builder
        totals = start_totals(builder, tile, in_memory=True)

        with cgutils.for_range(builder, builder.udiv(tile.depth, self._block)) as block:
            with cgutils.for_range(builder, builder.udiv(self._block, I64(BLOCK))):
                tile.prefetcher.advance(BLOCK * self._bits // 32 + 1)  # with room for a header

            k = builder.mul(block.index, self._block)
            rows = self._rows_at(tile.rows, block.index)
            self._sum_block(rows, k)

            group = builder.udiv(k, self._group_size)
            headers = self._panel_at(builder.mul(group, self._group_size), group)
            header = Header.load(builder, headers)
            for index, row in enumerate(rows):
                total = totals[index, 0]
                sums = self._sums_of_row(index)
                scale, row_sum = self._scale_and_sum(row)
                after = header.add_sums(builder, builder.load(total), sums, scale, row_sum)
                builder.store(after, total)

        finish_totals(builder, tile, totals)

    def _rows_at(self, rows: list[Address], block: Value) -> list[Address]:
        builder = self._builder
        size = row_group_words(builder, self._block) if self._is_split else I64(BLOCK_BYTES)
        return [row.moved(builder.mul(block, size)) for row in rows]

    def _scale_and_sum(self, row: Address) -> tuple[Value, Value]:
        if self._is_split:  # 16-bit weights have no zero point, and need no sum
            return self._builder.load(row.of(I64(0), F32)), None
        return load_scale_and_sum(self._builder, row)

    def _sum_block(self, rows: list[Address], k: Value) -> None:
        """Leave the products of the planes in `_sums`, those of like weight added up."""
        builder = self._builder
        if self._is_split:
            self._split(rows)
            activations = self._activations
            stride = I64(LONGEST_GROUP)
        else:
            activations = [rows[0].of(I64(VALUES_OFFSET))]
            stride = rows[0].stride

        for part in range(WIDTH // _COLUMNS):
            column_offset = I64(4 * _COLUMNS * part)
            for index in range(len(self._sums)):
                _instruction(builder, "tilezero", I8(_SUMS + index))

            with cgutils.for_range_slice(builder, I64(0), self._block, self.step) as (done, _):
                weights_offset = builder.mul(builder.add(k, done), I64(WIDTH))
                weights_offset = builder.add(weights_offset, column_offset)
                self._load(_ACTIVATIONS, activations, done, stride)
                self._load(_WEIGHTS, self._weights, weights_offset, I64(_VECTOR_BYTES))
                self._add_products()

            for index, sums in enumerate(self._sums):
                target = _moved(builder, sums, column_offset)
                _instruction(builder, "tilestored64", I8(_SUMS + index), target, I64(_VECTOR_BYTES))

    def _split(self, rows: list[Address]) -> None:
        """Put the low and the high bytes of the rows' 16-bit integers into two planes."""
        builder = self._builder
        integers = ir.VectorType(I16, BLOCK)
        with cgutils.for_range_slice(builder, I64(0), self._block, I64(BLOCK)) as (k, _):
            word = builder.add(builder.udiv(k, I64(2)), I64(1))  # past the scale
            for index, row in enumerate(rows):
                values = builder.load(row.of(word, integers), align=4)
                offset = builder.add(k, I64(index * LONGEST_GROUP))
                for shift, plane in zip((0, 8), self._activations, strict=True):
                    shifted = builder.lshr(values, integers(shift))
                    narrow = builder.trunc(shifted, ir.VectorType(I8, BLOCK))
                    ordered = in_byte_order(builder, narrow, range(0, BLOCK, 4))
                    builder.store(ordered, _moved(builder, plane, offset, ordered.type))

    def _load(self, first_register: int, planes: list[Value], offset: Value, stride: Value) -> None:
        for index, plane in enumerate(planes):
            source = _moved(self._builder, plane, offset)
            _instruction(self._builder, "tileloadd64", I8(first_register + index), source, stride)

    def _add_products(self) -> None:
        """The instruction's name says whether each operand is signed or unsigned."""
        activation_signs = "us" if self._is_split else "s"
        weight_signs = "us" if self._is_split else "u"
        for i, activation_sign in enumerate(activation_signs):
            for j, weight_sign in enumerate(weight_signs):
                registers = I8(_SUMS + i + j), I8(_ACTIVATIONS + i), I8(_WEIGHTS + j)
                _instruction(self._builder, f"tdpb{activation_sign}{weight_sign}d", *registers)

    def _sums_of_row(self, row: int) -> Value:
        """The terms may wrap around, since their total fits 32 bits."""
        builder = self._builder
        total = INTS(None)
        for index, sums in enumerate(self._sums):
            term = builder.load(_moved(builder, sums, I64(row * _VECTOR_BYTES), INTS))
            total = builder.add(total, builder.shl(term, INTS(8 * index)))
        return total


@primitive(types.void)
def _multiply_panel(
    builder: Builder,
    out: Address,
    x: Address,
    tiles: Value,
    panel: Address,
    depth: Value,
    group_size: Value,
    accumulate: Value,
    upcoming: Address,
    pace: Value,
) -> None:
    if not (HAS_AMX and (x.element == "uint8" or panel.element == "fixed16")):
        return

    emitter = _Panel(builder, x, panel, group_size)
    emitter.unpack(depth)
    _configure(builder, emitter.step)

    prefetcher = Prefetcher(builder, upcoming, pace)
    with cgutils.for_range(builder, tiles) as index:
        first = builder.mul(index.index, I64(ROWS))
        tile = Tile(
            rows=[x.row(first).row(I64(row)) for row in range(ROWS)],
            panels=[panel],
            outputs={(row, 0): out.row(first).row(I64(row)) for row in range(ROWS)},
            depth=depth,
            accumulate=accumulate,
            prefetcher=prefetcher,
        )
        emitter.multiply(tile)
    _instruction(builder, "tilerelease")


@function
def amx_matmul(
    out: Pointer,
    x: Pointer,
    rows: int,
    panels: Pointer,
    shape: Shape,
    accumulate: bool,
    upcoming: Pointer,
) -> None:
    """`matmul` for a multiple of `ROWS` rows, of bytes or beside 16-bit weights."""
    tiles = rows // ROWS
    pace = ceil_div(FULL_PACE, tiles)
    size = panel_size(panels, shape.depth, shape.group_size)

    for panel in range(shape.panels):
        target = out + panel * shape.output_stride
        ahead = upcoming + panel * size // STREAMS
        weights = at(panels, panel)
        _multiply_panel(
            target, x, tiles, weights, shape.depth, shape.group_size, accumulate, ahead, pace
        )
