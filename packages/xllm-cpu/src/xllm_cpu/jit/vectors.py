"""Vectors of `WIDTH` floats. Arithmetic mixes them with scalars, and is never reassociated."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from xllm_cpu.jit.language import (
    ELEMENTS,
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
    VectorType,
    call,
    primitive,
)
from xllm_cpu.jit.pointers import to_bfloat16
from xllm_cpu.machine import WIDTH

ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to an integer, which then lies in the sum's low bits."""

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_EXP_LIMIT = 80.0
_EXP_DEGREE = 6
_GELU_LIMIT = 6.0  # beyond it, GELU is ReLU to 1e-8
_LEAST_EXPONENT = -64.0  # far enough from subnormals that products stay clear of them too
_LN2_HIGH = 355 / 512  # short enough that its product with a small integer is exact


def broadcast(builder: Builder, scalar: Value) -> Value:
    zeros = ir.VectorType(scalar.type, WIDTH)(None)
    first = builder.insert_element(zeros, scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


def select_lanes(builder: Builder, x: Value, lanes: range) -> Value:
    return builder.shuffle_vector(x, x, _indices(lanes))


def concatenate(builder: Builder, low: Value, high: Value) -> Value:
    return builder.shuffle_vector(low, high, _indices(range(2 * low.type.count)))


def shuffle(builder: Builder, x: Value, y: Value, lanes: Sequence[int]) -> Value:
    """These lanes of `x` and `y` end to end."""
    return builder.shuffle_vector(x, y, _indices(lanes))


def transposed(builder: Builder, vectors: list[Value], run: int) -> list[Value]:
    """A square matrix with a vector for each row, whose entries are runs of so many lanes."""
    count = vectors[0].type.count
    vectors = list(vectors)

    # Each round swaps the two off-diagonal quarters of ever smaller squares. Unlike zipping, that
    # mostly keeps lanes within their 128 bits, which is cheap.
    distance = len(vectors) // 2
    while distance:
        step = distance * run
        upper = [count + lane - step if lane & step else lane for lane in range(count)]
        lower = [lane + step for lane in upper]
        for row in range(len(vectors)):
            if not row & distance:
                pair = vectors[row], vectors[row + distance]
                vectors[row] = shuffle(builder, *pair, upper)
                vectors[row + distance] = shuffle(builder, *pair, lower)
        distance //= 2
    return vectors


def _indices(lanes: Sequence[int]) -> Value:
    return ir.VectorType(I32, len(lanes))(list(lanes))


@primitive(VECTOR)
def splat(builder: Builder, x: Value) -> Value:
    """A scalar in every lane. A vector stays as it is."""
    return x if x.type == FLOATS else broadcast(builder, x)


def _define_operator(python_operator: object, instruction: str) -> None:
    operands = (VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)

    @primitive(VECTOR, python_operator, *operands)
    def emit(builder: Builder, x: Value, y: Value) -> Value:
        return getattr(builder, instruction)(splat(builder, x), splat(builder, y))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(VECTOR)
def fma(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    """`x * y + z`, fused."""
    operands = [splat(builder, each) for each in (x, y, z)]
    return call(builder, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, *operands)


@primitive(VECTOR)
def load(builder: Builder, source: Address) -> Value:
    """A whole vector, widened. One of bfloat16 must be in `lane` order."""
    if source.element == "bfloat16":
        words = ir.VectorType(I32, WIDTH // 2)
        pairs = builder.load(source.of(I64(0), words), align=2)
        low = builder.shl(pairs, words(16))
        high = builder.and_(pairs, words(~0xFFFF))
        return builder.bitcast(concatenate(builder, low, high), FLOATS)
    if source.element == "float16":
        bits = builder.load(source.of(I64(0), ir.VectorType(I16, WIDTH)), align=2)
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), WIDTH))
        return builder.fpext(halves, FLOATS)
    return builder.load(source.of(I64(0), FLOATS), align=4)


@primitive(types.void)
def store(builder: Builder, target: Address, x: Value) -> None:
    builder.store(splat(builder, x), target.of(I64(0), FLOATS), align=4)


def narrow(builder: Builder, x: Value, element: str) -> Value:
    """The nearest values of another type, in their own order. Integers must fit."""
    kind = ir.VectorType(ELEMENTS[element], WIDTH)
    if element == "float32":
        return x
    if element == "float16":
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(ir.HalfType(), WIDTH)), kind)
    if element == "bfloat16":
        return builder.trunc(to_bfloat16(builder, builder.bitcast(x, INTS)), kind)
    rounded = builder.fadd(x, splat(builder, F32(ROUNDER)))
    return builder.trunc(builder.bitcast(rounded, INTS), kind)


@primitive(types.void)
def store_narrow(builder: Builder, target: Address, x: Value) -> None:
    """Store a vector as the target's type."""
    stored = narrow(builder, x, target.element)
    builder.store(stored, target.of(I64(0), stored.type), align=1)


@primitive(types.void)
def copy(builder: Builder, target: Address, source: Address) -> None:
    """Copy a vector as it is stored."""
    kind = ir.VectorType(ELEMENTS[source.element], WIDTH)
    stored = builder.load(source.of(I64(0), kind), align=2)
    builder.store(stored, target.of(I64(0), kind), align=2)


@primitive(types.void)
def transpose(builder: Builder, target: Address, source: Address) -> None:
    """Copy a panel of `WIDTH` stored vectors, so that its rows become its columns."""
    kind = ir.VectorType(ELEMENTS[source.element], WIDTH)
    half = WIDTH // 2
    interleaved = [i + offset for i in range(half) for offset in (0, half)]
    # The column that each lane has. Taking rows in that order keeps the result in `lane` order.
    columns = interleaved if source.element == "bfloat16" else range(WIDTH)
    vectors = [builder.load(source.of(I64(row * WIDTH), kind), align=2) for row in columns]

    for row, vector in zip(columns, transposed(builder, vectors, 1), strict=True):
        builder.store(vector, target.of(I64(row * WIDTH), kind), align=2)


def _first_lanes(builder: Builder, count: Value) -> Value:
    """The mask of the first `count` lanes."""
    counts = broadcast(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", _indices(range(WIDTH)), counts)


@primitive(VECTOR)
def load_part(builder: Builder, source: Address, count: Value) -> Value:
    """At most `count` float32 values, then zeros."""
    is_whole = builder.icmp_signed(">=", count, I64(WIDTH))
    with builder.if_else(is_whole, likely=True) as (if_whole, if_part):
        with if_whole:
            whole = load(builder, source)
            whole_block = builder.block
        with if_part:
            name = f"llvm.masked.load.v{WIDTH}f32.p0"
            address = source.of(I64(0), FLOATS)
            mask = _first_lanes(builder, count)
            part = call(builder, name, FLOATS, address, I32(4), mask, FLOATS(None))
            part_block = builder.block

    result = builder.phi(FLOATS)
    result.add_incoming(whole, whole_block)
    result.add_incoming(part, part_block)
    return result


@primitive(types.void)
def store_part(builder: Builder, target: Address, x: Value, count: Value) -> None:
    """Store at most `count` lanes."""
    is_whole = builder.icmp_signed(">=", count, I64(WIDTH))
    with builder.if_else(is_whole, likely=True) as (if_whole, if_part):
        with if_whole:
            store(builder, target, x)
        with if_part:
            name = f"llvm.masked.store.v{WIDTH}f32.p0"
            address = target.of(I64(0), FLOATS)
            call(builder, name, ir.VoidType(), x, address, I32(4), _first_lanes(builder, count))


@primitive(VECTOR)
def where_at_least(
    builder: Builder, x: Value, bound: Value, then: Value, otherwise: Value
) -> Value:
    """`then` in the lanes where `x` reaches `bound`."""
    reaches = builder.fcmp_ordered(">=", x, splat(builder, bound))
    return builder.select(reaches, splat(builder, then), splat(builder, otherwise))


@primitive(VECTOR)
def where_bits(builder: Builder, bits: Value, then: Value, otherwise: Value) -> Value:
    """`then` in the lanes whose bit is set."""
    lane_bits = INTS([1 << lane for lane in range(WIDTH)])
    own_bits = builder.and_(broadcast(builder, builder.trunc(bits, I32)), lane_bits)
    is_set = builder.icmp_unsigned("!=", own_bits, INTS(None))
    return builder.select(is_set, splat(builder, then), splat(builder, otherwise))


@primitive(types.boolean)
def any_at_least(builder: Builder, x: Value, bound: Value) -> Value:
    reaches = builder.fcmp_ordered(">=", x, splat(builder, bound))
    bits = builder.bitcast(reaches, ir.IntType(WIDTH))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


def _larger(builder: Builder, x: Value, y: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@primitive(VECTOR)
def maximum(builder: Builder, x: Value, y: Value) -> Value:
    """The larger in each lane, and `y` where either is NaN."""
    return _larger(builder, splat(builder, x), splat(builder, y))


@primitive(VECTOR)
def magnitude(builder: Builder, x: Value) -> Value:
    return call(builder, f"llvm.fabs.v{WIDTH}f32", FLOATS, x)


def _reduce(builder: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the two halves of a vector until one lane is left."""
    while x.type.count > 1:
        count = x.type.count
        low = select_lanes(builder, x, range(count // 2))
        high = select_lanes(builder, x, range(count // 2, count))
        x = combine(low, high)
    return builder.extract_element(x, I32(0))


@primitive(types.float32)
def sum_of(builder: Builder, x: Value) -> Value:
    return _reduce(builder, x, builder.fadd)


@primitive(types.float32)
def max_of(builder: Builder, x: Value) -> Value:
    return _reduce(builder, x, lambda low, high: _larger(builder, low, high))


@primitive(VECTOR)
def exp(builder: Builder, x: Value) -> Value:
    """The exponential, to 3e-7 relative, as `2**power * exp(remainder)`.

    It is exactly 1 at 0, exactly 0 below -80, which keeps subnormals away, and flat above 80.
    """
    limit = splat(builder, F32(_EXP_LIMIT))
    x = builder.select(builder.fcmp_ordered("<", limit, x), limit, x)

    rounder = splat(builder, F32(ROUNDER))
    rounded = fma(builder, x, F32(math.log2(math.e)), rounder)
    power = builder.fsub(rounded, rounder)
    remainder = fma(builder, power, F32(-_LN2_HIGH), x)
    remainder = fma(builder, power, F32(_LN2_HIGH - math.log(2)), remainder)

    taylor_series = F32(1 / math.factorial(_EXP_DEGREE))
    for degree in reversed(range(_EXP_DEGREE)):
        taylor_series = fma(builder, taylor_series, remainder, F32(1 / math.factorial(degree)))

    exponent = builder.shl(builder.bitcast(rounded, INTS), INTS(_MANTISSA_BITS))
    exponent = builder.add(exponent, INTS(_EXPONENT_BIAS << _MANTISSA_BITS))
    result = builder.fmul(taylor_series, builder.bitcast(exponent, FLOATS))

    underflows = builder.fcmp_ordered("<", x, splat(builder, F32(-_EXP_LIMIT)))
    return builder.select(underflows, FLOATS(None), result)


@primitive(VECTOR)
def exp2(builder: Builder, x: Value) -> Value:
    """`2**x` to 2e-7 relative, for `x` up to 127. It is exactly 0 below -64."""
    return _exp2(builder, x, degree=5)


@primitive(VECTOR)
def rough_exp2(builder: Builder, x: Value) -> Value:
    """Likewise, to 1e-4."""
    return _exp2(builder, x, degree=3)


def _exp2(builder: Builder, x: Value, degree: int) -> Value:
    rounder = splat(builder, F32(ROUNDER + _EXPONENT_BIAS))
    rounded = builder.fadd(x, rounder)
    remainder = builder.fsub(x, builder.fsub(rounded, rounder))

    fitted = Chebyshev.interpolate(np.exp2, degree, domain=(-0.5, 0.5))
    series = _evaluate(builder, fitted.convert(kind=Polynomial), remainder)

    exponent = builder.shl(builder.bitcast(rounded, INTS), INTS(_MANTISSA_BITS))
    result = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    underflows = builder.fcmp_ordered("<", x, splat(builder, F32(_LEAST_EXPONENT)))
    return builder.select(underflows, FLOATS(None), result)


def _evaluate(builder: Builder, polynomial: Polynomial, x: Value) -> Value:
    """By Horner's rule."""
    highest, *lower = reversed(polynomial.coef.tolist())
    series = F32(highest)
    for coefficient in lower:
        series = fma(builder, series, x, F32(coefficient))
    return series


@primitive(VECTOR)
def gelu(builder: Builder, x: Value) -> Value:
    """The exact GELU, to 3e-7, as `relu(x) - |x| * tail(|x|)`, which needs no division.

    `tail` is that of the normal distribution, whose logarithm is close to a polynomial.
    """
    points = np.linspace(0, _GELU_LIMIT, 257)
    tails = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in points])
    log_tail = Polynomial.fit(points, np.log2(tails), deg=6, w=tails**0.75).convert()

    limit = splat(builder, F32(_GELU_LIMIT))
    distance = magnitude(builder, x)
    distance = builder.select(builder.fcmp_ordered("<", distance, limit), distance, limit)
    tail = _exp2(builder, _evaluate(builder, log_tail, distance), degree=5)
    return fma(builder, builder.fneg(distance), tail, _larger(builder, FLOATS(None), x))


@primitive(types.float32)
def power_of_two(builder: Builder, x: Value) -> Value:
    """`2**x` for a whole number up to 127. It is 0 below -64, and for NaN."""
    rounded = builder.fadd(x, F32(ROUNDER + _EXPONENT_BIAS))
    exponent = builder.shl(builder.bitcast(rounded, I32), I32(_MANTISSA_BITS))
    is_in_range = builder.fcmp_ordered(">=", x, F32(_LEAST_EXPONENT))
    return builder.select(is_in_range, builder.bitcast(exponent, F32), F32(0))
