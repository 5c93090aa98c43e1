"""Panels of GGUF's blocks: how they are laid out, and how they are unpacked.

A panel is made of 16-bit halves. For each group it holds a vector of float16 scales and, if the
format has them, one of minimums. Each block of the group then has

- a vector of halves: the sub-scales and then the sub-minimums, as fields from the lowest bit up;
- a vector of 32-bit words for each bit of a code. Byte `i` of these words holds the codes at depth
  `i` of each of the block's quads, as `pieces_of` says.

A format without sub-blocks has only blocks, and their halves are the float16 scales.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm.backend import BLOCK_FORMATS, BlockFormat
from xllm_cpu.jit.byte_tile import BLOCK
from xllm_cpu.jit.language import FLOATS, I16, I64, INTS, Address, Builder, Value, primitive
from xllm_cpu.machine import WIDTH

QUADS = BLOCK // 4
UNPACKED_VECTORS = QUADS + 4
"""Of words in an unpacked block: its quads, then a scale and a minimum for each sub-block."""

_HALVES = ir.VectorType(I16, WIDTH)
_EACH_BYTE = 0x01010101


class Piece(NamedTuple):
    """Some neighbouring bits of a quad's codes, and where a block keeps them."""

    quad: int
    bit_of_code: int
    word: int
    bit_of_byte: int
    width: int


@cache
def pieces_of(bits: int) -> list[Piece]:
    """As many codes as can lie whole, which unpack fastest. The others fill the bits left over."""
    per_byte, spare = divmod(8, bits)
    whole = per_byte * bits
    pieces = [
        Piece(quad, 0, quad // per_byte, quad % per_byte * bits, bits) for quad in range(whole)
    ]

    done = 0
    while done < spare * bits:
        quad, bit_of_code = divmod(done, bits)
        word, used = divmod(done, spare)
        width = min(bits - bit_of_code, spare - used)
        pieces.append(Piece(whole + quad, bit_of_code, word, 8 - spare + used, width))
        done += width
    return pieces


def sub_blocks(form: BlockFormat) -> int:
    """In a block."""
    return BLOCK // (form.sub_block or BLOCK)


def header_vectors(form: BlockFormat) -> int:
    return 0 if form.sub_block is None else 1 + form.has_minimums


def block_vectors(form: BlockFormat) -> int:
    return 1 + 2 * form.bits


class Block(NamedTuple):
    """Emits the loads of one block, each where a tile needs it. Each lane is a column."""

    number: Value
    quad: Callable[[int], Value]
    """Four neighbouring codes, as unsigned bytes."""
    scale: Callable[[int], Value]
    """Of a sub-block, as floats that include the group's."""
    minimum: Callable[[int], Value]


@contextmanager
def packed_blocks(
    builder: Builder, panel: Address, blocks: Value, group_blocks: Value
) -> Iterator[Block]:
    """A loop over the blocks of whole groups."""
    form = BLOCK_FORMATS[panel.element]
    if form.sub_block is None:
        group_blocks = blocks  # with no header between them

    with cgutils.for_range(builder, builder.udiv(blocks, group_blocks)) as group:
        first = builder.mul(group.index, group_blocks)

        def after(headers: Value, number: Value) -> Address:
            of_headers = builder.mul(headers, I64(header_vectors(form) * WIDTH))
            of_blocks = builder.mul(number, I64(block_vectors(form) * WIDTH))
            return panel.moved(builder.add(of_headers, of_blocks))

        header = after(group.index, first)
        factors = [_floats(builder, header, index) for index in range(header_vectors(form))]
        with cgutils.for_range(builder, group_blocks) as within:
            number = builder.add(first, within.index)
            block = after(builder.add(group.index, I64(1)), number)
            factor = partial(_factor, builder, block, factors)
            yield Block(
                number, partial(_quad, builder, block), partial(factor, 0), partial(factor, 1)
            )


@contextmanager
def unpacked_blocks(builder: Builder, room: Address, blocks: Value) -> Iterator[Block]:
    """A loop over blocks that `unpack` has written."""
    with cgutils.for_range(builder, blocks) as loop:

        def vector(index: int, kind: ir.VectorType) -> Value:
            return builder.load(_unpacked(builder, room, loop.index, index, kind), align=4)

        yield Block(
            loop.index,
            quad=lambda quad: vector(quad, INTS),
            scale=lambda sub_block: vector(QUADS + 2 * sub_block, FLOATS),
            minimum=lambda sub_block: vector(QUADS + 2 * sub_block + 1, FLOATS),
        )


@primitive(types.void)
def unpack(
    builder: Builder, room: Address, panel: Address, blocks: Value, group_blocks: Value
) -> None:
    """Write some blocks out with a byte for each code, so that many rows can share that work."""
    form = BLOCK_FORMATS[panel.element]
    with packed_blocks(builder, panel, blocks, group_blocks) as block:
        loads = [partial(block.quad, quad) for quad in range(QUADS)]
        for sub_block in range(sub_blocks(form)):
            loads += [partial(block.scale, sub_block), partial(block.minimum, sub_block)]
        for index, load in enumerate(loads):
            vector = load()
            target = _unpacked(builder, room, block.number, index, vector.type)
            builder.store(vector, target, align=4)


def _unpacked(builder: Builder, room: Address, block: Value, index: int, kind: ir.Type) -> Value:
    start = builder.mul(block, I64(UNPACKED_VECTORS * WIDTH))
    return room.of(builder.add(start, I64(index * WIDTH)), kind)


def _floats(builder: Builder, halves: Address, index: int) -> Value:
    """A vector of float16, widened."""
    stored = halves.of(I64(index * WIDTH), ir.VectorType(ir.HalfType(), WIDTH))
    return builder.fpext(builder.load(stored, align=2), FLOATS)


def _quad(builder: Builder, block: Address, quad: int) -> Value:
    def bits_of(piece: Piece) -> Value:
        word = builder.load(block.of(I64((1 + 2 * piece.word) * WIDTH), INTS), align=2)
        shift = piece.bit_of_byte - piece.bit_of_code
        moved = builder.lshr(word, INTS(shift)) if shift >= 0 else builder.shl(word, INTS(-shift))
        mask = ((1 << piece.width) - 1) << piece.bit_of_code
        return builder.and_(moved, INTS(mask * _EACH_BYTE))

    pieces = pieces_of(BLOCK_FORMATS[block.element].bits)
    return reduce(builder.or_, [bits_of(piece) for piece in pieces if piece.quad == quad])


def _factor(
    builder: Builder, block: Address, of_group: list[Value], which: int, sub_block: int
) -> Value:
    """A sub-block's scale if `which` is 0, or its minimum if 1."""
    form = BLOCK_FORMATS[block.element]
    if which and not form.has_minimums:
        return FLOATS(None)
    if form.sub_block is None:
        return _floats(builder, block, 0)

    width = form.sub_scale_bits
    lowest = (which * sub_blocks(form) + sub_block) * width
    fields = builder.zext(builder.load(block.of(I64(0), _HALVES), align=2), INTS)
    at_the_top = builder.shl(fields, INTS(32 - width - lowest))
    shift_down = builder.lshr if form.has_minimums else builder.ashr  # the others are signed
    field = shift_down(at_the_top, INTS(32 - width))
    return builder.fmul(builder.sitofp(field, FLOATS), of_group[which])
