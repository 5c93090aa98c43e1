"""Pointers: `p + n`, `p[i]`, `p[i] = x` and `at(p, row)`. 16-bit floats read and write as float32."""

import operator
from typing import Any

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import (
    ELEMENTS,
    F32,
    I16,
    I32,
    I64,
    Address,
    Builder,
    PointerType,
    Value,
    primitive,
)
from xllm_cpu.machine import WIDTH


def _same(pointer: PointerType, *others: Any) -> PointerType:
    return pointer


def _scalar(pointer: PointerType, index: Any) -> Any:
    return types.float32 if "float" in pointer.element else types.int64


@primitive(_same, operator.add, (PointerType, types.Integer))
def _add(b: Builder, p: Address, offset: Value) -> Value:
    return p.moved(offset).value


@primitive(_same)
def at(b: Builder, p: Address, row: Value) -> Value:
    return p.moved(b.mul(row, p.stride)).value


@primitive(_same)
def strided(b: Builder, p: Address, stride: Value) -> Value:
    """The same address, with rows `stride` elements apart."""
    return b.insert_value(p.value, stride, 1)


@primitive(_same)
def every(b: Builder, p: Address, step: Value) -> Value:
    """The same address, with only each `step`th row."""
    return b.insert_value(p.value, b.mul(p.stride, step), 1)


@primitive(PointerType("float32"))
def as_floats(b: Builder, p: Address) -> Value:
    return p.value


@primitive(types.int64)
def lane(b: Builder, p: Address, column: Value) -> Value:
    """Where a packed vector keeps a column.

    bfloat16 pairs each column of the first half with one of the second in a 32-bit word, so that
    either half widens with a single bit operation.
    """
    if p.element != "bfloat16":
        return column
    half = I64(WIDTH // 2)
    return b.add(b.shl(b.urem(column, half), I64(1)), b.udiv(column, half))


@primitive(_scalar, operator.getitem, (PointerType, types.Integer))
def _get(b: Builder, p: Address, index: Value) -> Value:
    value = b.load(p.of(index))
    if p.element == "bfloat16":
        return b.bitcast(b.shl(b.zext(value, I32), I32(16)), F32)
    if p.element == "float16":
        return b.fpext(b.bitcast(value, ir.HalfType()), F32)
    if p.element == "uint8":
        return b.zext(value, I64)
    return b.sext(value, I64) if value.type == I32 else value


@primitive(types.void, operator.setitem, (PointerType, types.Integer, types.Number))
def _set(b: Builder, p: Address, index: Value, value: Value) -> None:
    if p.element == "bfloat16":  # to nearest, ties to even
        bits = b.bitcast(value, I32)
        odd = b.and_(b.lshr(bits, I32(16)), I32(1))
        value = b.trunc(b.lshr(b.add(b.add(bits, I32(0x7FFF)), odd), I32(16)), I16)
    elif p.element == "float16":
        value = b.bitcast(b.fptrunc(value, ir.HalfType()), I16)
    elif ELEMENTS[p.element] == I32:
        value = b.trunc(value, I32)
    b.store(value, p.of(index))
