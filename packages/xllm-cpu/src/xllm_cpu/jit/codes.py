"""Panels of integer weights: how their codes are laid out, packed and unpacked.

The depth is cut into groups. For each group, a panel holds a vector of headers and then vectors of
32-bit words. A header is a float32 scale whose low byte is the zero point. A word holds

- two signed codes of 16 bits;
- or four of 8 bits, in `BYTE_ORDER`;
- or eight of 4 bits: four in the low halves of its bytes, and the next four in the high halves.

MXFP4's scales are powers of two and its zero point is fixed, so its header is one byte: the scale's
exponent, as the checkpoint has it.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types

from xllm.backend import E2M1_VALUES
from xllm_cpu.jit.compiler import inlined
from xllm_cpu.jit.dots import as_lanes, look_up
from xllm_cpu.jit.language import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    Address,
    Builder,
    Pointer,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.vectors import broadcast, fma, select_lanes, splat
from xllm_cpu.machine import WIDTH

CODE_BITS = {"fixed16": 16, "fixed8": 8, "fixed4": 4, "mxfp4": 4}
ZERO_POINT_MASK = 0xFF
"""The zero point's bits in a header. The others are the scale's."""

BYTE_ORDER = (0, 2, 1, 3)
"""The depth of each byte. A mask then gives a word's first two as 16-bit integers, and a shift
the other two. It is its own inverse."""

MXFP4_STEP = 0.5
MXFP4_ZERO_POINT = 12
MXFP4_LEVELS = tuple(round(value / MXFP4_STEP) + MXFP4_ZERO_POINT for value in E2M1_VALUES)
"""The integer code that each code of MXFP4 is unpacked to."""
MANTISSA_BITS = 23
LEAST_MXFP4_SCALE = 1 << (MANTISSA_BITS - 1)
"""The bits of 2**-127, for which the exponent 0 stands. As a float32 it is subnormal."""

PACKED_AT_ONCE = 16
"""The codes that `pack` takes."""

_E2M1_MAGNITUDE_MASK = 0b0111


@primitive(types.int64)
def code_bits(builder: Builder, panels: Address) -> Value:
    """The bits in a weight's code, or 0 if the panels hold floats."""
    return I64(CODE_BITS.get(panels.element, 0))


@primitive(types.boolean)
def is_mxfp4(builder: Builder, panels: Address) -> Value:
    return ir.IntType(1)(panels.element == "mxfp4")


def header_words(element: str) -> int:
    """The words that a group's headers take in a panel."""
    return WIDTH // 4 if element == "mxfp4" else WIDTH


@primitive(types.int64)
def panel_words(builder: Builder, panels: Address, depth: Value, groups: Value) -> Value:
    """The words that the codes of this depth take in a panel, with so many groups' headers."""
    codes = builder.mul(depth, I64(CODE_BITS.get(panels.element, 0) * WIDTH // 32))
    return builder.add(codes, builder.mul(groups, I64(header_words(panels.element))))


@inlined
def panel_size(panels: Pointer, depth: int, group_size: int) -> int:
    """The elements that a panel of this depth takes."""
    return panel_words(panels, depth, depth // group_size) if code_bits(panels) else depth * WIDTH


def in_byte_order(builder: Builder, values: Value, starts: range) -> Value:
    """Four of the values from each start, as the bytes of a word have them."""
    lanes = [start + depth for start in starts for depth in BYTE_ORDER]
    return builder.shuffle_vector(values, values, ir.VectorType(I32, len(lanes))(lanes))


@primitive(types.void)
def pack(builder: Builder, words: Address, source: Address, census: Address, zero: Value) -> None:
    """Pack codes that have a byte each, and count in bytes those that stand for zero."""
    codes = builder.load(source.of(I64(0), ir.VectorType(I8, PACKED_AT_ONCE)), align=1)
    if CODE_BITS[words.element] == 4:
        low = in_byte_order(builder, codes, range(0, PACKED_AT_ONCE, 8))
        high = in_byte_order(builder, codes, range(4, PACKED_AT_ONCE, 8))
        packed = builder.or_(low, builder.shl(high, high.type(4)))
    else:
        packed = in_byte_order(builder, codes, range(0, PACKED_AT_ONCE, 4))
    builder.store(packed, words.of(I64(0), packed.type), align=4)

    if words.element == "mxfp4":
        differences = builder.and_(codes, codes.type(_E2M1_MAGNITUDE_MASK))
    else:
        zeros = select_lanes(
            builder, broadcast(builder, builder.trunc(zero, I8)), range(PACKED_AT_ONCE)
        )
        differences = builder.xor(codes, zeros)
    is_zero = builder.icmp_unsigned("==", differences, codes.type(None))
    counts = census.of(I64(0), codes.type)
    more = builder.add(builder.load(counts, align=1), builder.zext(is_zero, codes.type))
    builder.store(more, counts, align=1)


def load_bytes(builder: Builder, words: Address, quad: int) -> Value:
    """The `quad`th four codes of each column, from `words` on, as unsigned bytes."""
    word, nibble = divmod(quad, 8 // CODE_BITS[words.element])
    codes = builder.load(words.of(I64(word * INTS.count), INTS), align=4)
    if words.element == "fixed8":
        return codes

    codes = builder.and_(builder.lshr(codes, INTS(4 * nibble)), INTS(0x0F0F0F0F))
    return look_up(builder, MXFP4_LEVELS, codes) if words.element == "mxfp4" else codes


def load_pairs(builder: Builder, words: Address, pair: int) -> Value:
    """The `pair`th two codes of each column, from `words` on, as 16-bit integers."""
    if words.element == "fixed16":
        return builder.load(words.of(I64(pair * INTS.count), INTS), align=4)

    quad, is_second = divmod(pair, 2)
    halves = as_lanes(builder, load_bytes(builder, words, quad), I16)
    if is_second:
        return builder.lshr(halves, halves.type(8))
    return builder.and_(halves, halves.type(0xFF))


class Header(NamedTuple):
    """What a group's codes stand for in each column, as vectors of floats."""

    scales: Value
    zero_points: Value | None
    """`None` for 16-bit codes."""

    @classmethod
    def load(cls, builder: Builder, group: Address, bias: int = 0) -> "Header":
        """`bias` is what the tile takes off each code."""
        if group.element == "mxfp4":
            exponents = builder.load(group.of(I64(0), ir.VectorType(I8, WIDTH)), align=4)
            bits = builder.shl(builder.zext(exponents, INTS), INTS(MANTISSA_BITS))
            bits = call(builder, f"llvm.smax.v{WIDTH}i32", INTS, bits, INTS(LEAST_MXFP4_SCALE))
            scales = builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(MXFP4_STEP))
            return cls(scales, FLOATS(float(MXFP4_ZERO_POINT - bias)))

        headers = builder.load(group.of(I64(0), INTS), align=4)
        scales = builder.bitcast(builder.and_(headers, INTS(~ZERO_POINT_MASK)), FLOATS)
        if group.element == "fixed16":
            return cls(scales, None)

        zero_points = builder.sub(builder.and_(headers, INTS(ZERO_POINT_MASK)), INTS(bias))
        return cls(scales, builder.sitofp(zero_points, FLOATS))

    def add_sums(
        self, builder: Builder, total: Value, sums: Value, row_scale: Value, row_sum: Value
    ) -> Value:
        """`total` plus the integer `sums` scaled back to floats, less the zero points' share."""
        value = builder.fmul(builder.sitofp(sums, FLOATS), splat(builder, row_scale))
        if self.zero_points is not None:
            value = fma(builder, builder.fneg(self.zero_points), row_sum, value)
        return fma(builder, value, self.scales, total)
