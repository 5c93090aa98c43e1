"""Vectors of `WIDTH` floats. Arithmetic mixes them with scalars, and is never reassociated."""

import math
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import (
    ELEMENTS,
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    VECTOR,
    Address,
    Builder,
    Value,
    VectorType,
    call,
    primitive,
)
from xllm_cpu.machine import WIDTH

INTS = ir.VectorType(I32, WIDTH)
_MIXED = (VectorType, VectorType), (VectorType, types.Float), (types.Float, VectorType)


def broadcast(b: Builder, scalar: Value) -> Value:
    first = b.insert_element(ir.VectorType(scalar.type, WIDTH)(None), scalar, I32(0))
    return b.shuffle_vector(first, first, INTS(None))


def lanes(indices: range) -> Value:
    return ir.VectorType(I32, len(indices))(list(indices))


@primitive(VECTOR)
def splat(b: Builder, x: Value) -> Value:
    return x if x.type == FLOATS else broadcast(b, x)


def _arithmetic(function: object, instruction: str) -> None:
    primitive(VECTOR, function, *_MIXED)(
        lambda b, x, y: getattr(b, instruction)(splat(b, x), splat(b, y))
    )


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")


@primitive(VECTOR)
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, splat(b, x), splat(b, y), splat(b, z))


@primitive(VECTOR)
def load(b: Builder, p: Address) -> Value:
    """A whole vector, widened. One of bfloat16 must be in `lane` order."""
    if p.element == "bfloat16":
        words = ir.VectorType(I32, WIDTH // 2)
        pairs = b.load(p.of(I64(0), words), align=2)
        low, high = (
            b.shl(pairs, words([16] * words.count)),
            b.and_(pairs, words([-65536] * words.count)),
        )
        return b.bitcast(b.shuffle_vector(low, high, lanes(range(WIDTH))), FLOATS)
    if p.element == "float16":
        bits = b.load(p.of(I64(0), ir.VectorType(I16, WIDTH)), align=2)
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), WIDTH)), FLOATS)
    return b.load(p.of(I64(0), FLOATS), align=4)


@primitive(types.void)
def store(b: Builder, p: Address, x: Value) -> None:
    b.store(splat(b, x), p.of(I64(0), FLOATS), align=4)


@primitive(types.void)
def copy(b: Builder, target: Address, source: Address) -> None:
    """A vector as it is stored."""
    kind = ir.VectorType(ELEMENTS[source.element], WIDTH)
    b.store(b.load(source.of(I64(0), kind), align=2), target.of(I64(0), kind), align=2)


def _first(b: Builder, count: Value) -> Value:
    return b.icmp_signed("<", lanes(range(WIDTH)), broadcast(b, b.trunc(count, I32)))


@primitive(VECTOR)
def load_part(b: Builder, p: Address, count: Value) -> Value:
    """At most `count` float32 values, then zeros."""
    with b.if_else(b.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
        with whole:
            full = load(b, p), b.block
        with part:
            name, zeros = f"llvm.masked.load.v{WIDTH}f32.p0", FLOATS(None)
            tail = (
                call(b, name, FLOATS, p.of(I64(0), FLOATS), I32(4), _first(b, count), zeros),
                b.block,
            )
    result = b.phi(FLOATS)
    result.add_incoming(*full)
    result.add_incoming(*tail)
    return result


@primitive(types.void)
def store_part(b: Builder, p: Address, x: Value, count: Value) -> None:
    with b.if_else(b.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
        with whole:
            store(b, p, x)
        with part:
            name = f"llvm.masked.store.v{WIDTH}f32.p0"
            call(b, name, ir.VoidType(), x, p.of(I64(0), FLOATS), I32(4), _first(b, count))


@primitive(VECTOR)
def where_at_least(b: Builder, x: Value, bound: Value, then: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered(">=", x, splat(b, bound)), splat(b, then), splat(b, otherwise))


@primitive(VECTOR)
def where_bits(b: Builder, bits: Value, then: Value, otherwise: Value) -> Value:
    """`then` in the lanes whose bit is set."""
    chosen = b.and_(broadcast(b, b.trunc(bits, I32)), INTS([1 << i for i in range(WIDTH)]))
    return b.select(b.icmp_unsigned("!=", chosen, INTS(None)), splat(b, then), splat(b, otherwise))


@primitive(types.boolean)
def any_at_least(b: Builder, x: Value, bound: Value) -> Value:
    mask = ir.IntType(WIDTH)
    return b.icmp_unsigned("!=", b.bitcast(b.fcmp_ordered(">=", x, splat(b, bound)), mask), mask(0))


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(VECTOR)
def maximum(b: Builder, x: Value, y: Value) -> Value:
    """`y` where either is NaN."""
    return _larger(b, splat(b, x), splat(b, y))


def _fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (count := x.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        x = combine(*(b.shuffle_vector(x, x, lanes(half)) for half in halves))
    return b.extract_element(x, I32(0))


@primitive(types.float32)
def sum_of(b: Builder, x: Value) -> Value:
    return _fold(b, x, b.fadd)


@primitive(types.float32)
def max_of(b: Builder, x: Value) -> Value:
    return _fold(b, x, lambda left, right: _larger(b, left, right))


@primitive(VECTOR)
def exp(b: Builder, x: Value) -> Value:
    """To 3e-7 relative. Exactly 1 at 0, exactly 0 below -80, which keeps subnormals away, and flat above 80."""
    limit, rounder = splat(b, F32(80.0)), splat(b, F32(1.5 * 2**23))
    x = b.select(b.fcmp_ordered("<", limit, x), limit, x)
    rounded = fma(b, x, F32(math.log2(math.e)), rounder)  # its low bits are now the power of two
    power = b.fsub(rounded, rounder)
    ln2_high = 355 / 512  # short enough that its product with `power` is exact
    rest = fma(b, power, F32(ln2_high - math.log(2)), fma(b, power, F32(-ln2_high), x))
    series = F32(1 / math.factorial(6))
    for term in reversed(range(6)):
        series = fma(b, series, rest, F32(1 / math.factorial(term)))
    scale = b.add(b.shl(b.bitcast(rounded, INTS), INTS([23] * WIDTH)), INTS([127 << 23] * WIDTH))
    underflows = b.fcmp_ordered("<", x, splat(b, F32(-80.0)))
    return b.select(underflows, FLOATS(None), b.fmul(series, b.bitcast(scale, FLOATS)))
