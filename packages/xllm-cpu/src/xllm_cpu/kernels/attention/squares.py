"""Squares, which the KV cache is made of: `WIDTH` columns by `WIDTH` depths of a matrix.

A square is a run of vectors, each with a word for every column. A word is one float, or the
integers of two neighbouring depths. Keys have tokens as their columns, and values channels.
"""

from typing import Any

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import (
    ELEMENTS,
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    Address,
    Builder,
    Value,
    primitive,
)
from xllm_cpu.jit.vectors import ROUNDER, narrow, shuffle, splat, store, transposed
from xllm_cpu.machine import WIDTH

SQUARE = WIDTH * WIDTH

# The three bits that int16 leaves unused give the other operand more, in a sum of 32 bits.
_LARGEST_INTEGERS = {"int16": 8191, "int8": 127}


def depths_per_word(element: str) -> int:
    return 2 if element in _LARGEST_INTEGERS else 1


def vector_type(element: str) -> Any:
    """Of a square's vectors, element by element."""
    return ir.VectorType(ELEMENTS[element], WIDTH * depths_per_word(element))


@primitive(types.int64)
def largest_integer(builder: Builder, squares: Address) -> Value:
    """The magnitude that these squares' integers reach, or 0 if they hold floats."""
    return I64(_LARGEST_INTEGERS.get(squares.element, 0))


@primitive(types.void)
def store_column(builder: Builder, square: Address, column: Value, x: Value) -> None:
    """Store all depths of one column."""
    depths = depths_per_word(square.element)
    stored = narrow(builder, x, square.element)
    if depths > 1:
        word_type = ir.IntType(depths * stored.type.element.width)
        stored = builder.bitcast(stored, ir.VectorType(word_type, WIDTH // depths))

    top = square.moved(builder.mul(column, I64(depths)))
    for index in range(stored.type.count):
        word = builder.extract_element(stored, I32(index))
        builder.store(word, top.of(I64(index * depths * WIDTH), word.type))


@primitive(types.void)
def store_depth(builder: Builder, square: Address, depth: Value, x: Value) -> None:
    """Store all columns at one depth."""
    depths = I64(depths_per_word(square.element))
    half = builder.urem(depth, depths)
    offset = builder.mul(builder.sub(depth, half), I64(WIDTH))
    target = square.of(offset, vector_type(square.element))

    stored = narrow(builder, x, square.element)
    if depths_per_word(square.element) > 1:
        halves = ir.VectorType(ir.IntType(1), 2 * WIDTH)
        is_own = builder.select(
            builder.trunc(half, ir.IntType(1)), halves([0, 1] * WIDTH), halves([1, 0] * WIDTH)
        )
        twice = shuffle(builder, stored, stored, [lane // 2 for lane in range(2 * WIDTH)])
        stored = builder.select(is_own, twice, builder.load(target, align=1))
    builder.store(stored, target, align=1)


@primitive(types.void)
def copy_two_depths(builder: Builder, target: Address, first: Address, second: Address) -> None:
    """Copy two runs of `WIDTH` stored elements to an even depth of a square, and the next."""
    run = ir.VectorType(ELEMENTS[target.element], WIDTH)
    runs = [builder.load(source.of(I64(0), run), align=1) for source in (first, second)]

    lanes = list(range(2 * WIDTH))
    if depths_per_word(target.element) > 1:
        lanes = [column + start for column in range(WIDTH) for start in (0, WIDTH)]
    both = shuffle(builder, runs[0], runs[1], lanes)
    builder.store(both, target.of(I64(0), both.type), align=1)


@primitive(types.void)
def store_two_depths(builder: Builder, target: Address, even: Value, odd: Value) -> None:
    """Store all columns at an even depth of a square of floats or of int16, and at the next."""
    if depths_per_word(target.element) == 1:
        store(builder, target, even)
        store(builder, target.moved(I64(WIDTH)), odd)
        return

    rounder = splat(builder, F32(ROUNDER))
    low, high = (builder.bitcast(builder.fadd(x, rounder), INTS) for x in (even, odd))
    words = builder.or_(builder.and_(low, INTS(0xFFFF)), builder.shl(high, INTS(16)))
    builder.store(words, target.of(I64(0), INTS), align=1)


@primitive(types.void)
def transpose(builder: Builder, target: Address, source: Address) -> None:
    """Copy a square, so that its depths become its columns."""
    depths = depths_per_word(source.element)
    kind = vector_type(source.element)
    offsets = [I64(offset) for offset in range(0, SQUARE, kind.count)]
    vectors = [builder.load(source.of(offset, kind), align=1) for offset in offsets]

    if depths > 1:  # two neighbouring words are a small square, which then moves as one
        swapped = [first + lane for first in range(0, kind.count, 4) for lane in (0, 2, 1, 3)]
        vectors = [shuffle(builder, vector, vector, swapped) for vector in vectors]

    for offset, vector in zip(offsets, transposed(builder, vectors, depths**2), strict=True):
        builder.store(vector, target.of(offset, kind), align=1)


def load_vector(builder: Builder, source: Address) -> Value:
    """One of a square's vectors, as floats or as pairs of 16-bit integers."""
    element = source.element
    stored = builder.load(source.of(I64(0), vector_type(element)), align=1)

    if element == "int8":
        return builder.sext(stored, vector_type("int16"))
    if element == "float16":
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), WIDTH)), FLOATS)
    if element == "bfloat16":
        words = builder.zext(stored, ir.VectorType(I32, WIDTH))
        return builder.bitcast(builder.shl(words, words.type(16)), FLOATS)
    return stored
