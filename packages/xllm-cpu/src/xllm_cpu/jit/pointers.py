"""Pointers in kernels: `p + n`, `p[i]`, `p[i] = x` and `at(p, row)`.

16-bit floats are read and written as float32, and all integers as int64.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import (
    ELEMENTS,
    F32,
    I8,
    I16,
    I32,
    I64,
    Address,
    Builder,
    PointerType,
    Value,
    call,
    primitive,
)
from xllm_cpu.machine import WIDTH

CACHE_LINE_BYTES = 64

_FOR_READING = I32(0)
_INTO_ALL_LEVELS = I32(3)
_AS_DATA = I32(1)


def _same_type(pointer: PointerType, *others: Any) -> PointerType:
    return pointer


def _scalar_type(pointer: PointerType, index: Any) -> Any:
    return types.float32 if "float" in pointer.element else types.int64


@primitive(_same_type, operator.add, (PointerType, types.Integer))
def _add(builder: Builder, pointer: Address, offset: Value) -> Value:
    return pointer.moved(offset).value


@primitive(_same_type)
def at(builder: Builder, pointer: Address, row: Value) -> Value:
    """The start of a row."""
    return pointer.row(row).value


@primitive(_same_type)
def strided(builder: Builder, pointer: Address, stride: Value) -> Value:
    """The same address, with rows `stride` elements apart."""
    return pointer.with_stride(stride).value


@primitive(_same_type)
def every(builder: Builder, pointer: Address, step: Value) -> Value:
    """The same address, with only each `step`th row."""
    return pointer.with_stride(builder.mul(pointer.stride, step)).value


@primitive(types.int64)
def row_stride(builder: Builder, pointer: Address) -> Value:
    return pointer.stride


@primitive(types.void)
def prefetch(builder: Builder, pointer: Address) -> None:
    """Start to fetch a cache line. Any address will do."""
    hints = _FOR_READING, _INTO_ALL_LEVELS, _AS_DATA
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer.of(I64(0), I8), *hints)


@primitive(PointerType("float32"))
def as_floats(builder: Builder, pointer: Address) -> Value:
    """The same 32-bit words, as floats."""
    return pointer.value


@primitive(types.int64)
def lane(builder: Builder, pointer: Address, column: Value) -> Value:
    """Where a packed vector keeps a column.

    bfloat16 pairs each column of the first half with one of the second in a 32-bit word, so that
    either half widens with a single bit operation.
    """
    if pointer.element != "bfloat16":
        return column
    word = builder.urem(column, I64(WIDTH // 2))
    half = builder.udiv(column, I64(WIDTH // 2))
    return builder.add(builder.shl(word, I64(1)), half)


@primitive(_scalar_type, operator.getitem, (PointerType, types.Integer))
def _get(builder: Builder, pointer: Address, index: Value) -> Value:
    stored = builder.load(pointer.of(index))
    if pointer.element == "bfloat16":
        bits = builder.shl(builder.zext(stored, I32), I32(16))
        return builder.bitcast(bits, F32)
    if pointer.element == "float16":
        return builder.fpext(builder.bitcast(stored, ir.HalfType()), F32)
    if pointer.element == "uint8":
        return builder.zext(stored, I64)
    if stored.type == I32:
        return builder.sext(stored, I64)
    return stored


@primitive(types.void, operator.setitem, (PointerType, types.Integer, types.Number))
def _set(builder: Builder, pointer: Address, index: Value, value: Value) -> None:
    if pointer.element == "bfloat16":
        value = builder.trunc(to_bfloat16(builder, builder.bitcast(value, I32)), I16)
    elif pointer.element == "float16":
        value = builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)
    elif ELEMENTS[pointer.element] == I32:
        value = builder.trunc(value, I32)
    builder.store(value, pointer.of(index))


def to_bfloat16(builder: Builder, bits: Value) -> Value:
    """Round the bits of a float32, or of a vector, to nearest and ties to even, in the low half."""
    constant = bits.type
    is_odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
    rounded = builder.add(builder.add(bits, constant(0x7FFF)), is_odd)
    return builder.lshr(rounded, constant(16))
