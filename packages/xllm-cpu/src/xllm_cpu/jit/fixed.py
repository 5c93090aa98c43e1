"""Products of 16-bit integers, of which x86 does twice as many in a cycle as of floats.

A row of activations is cut into groups. Each is a float32 scale and then its integers, two to a
word; each group's sum follows at the row's end. A panel of weights has for each group a vector of
scales, whose low bytes are the zeros, and then vectors of words. Each half of a word holds one code
of 16 bits, two of 8 or four of 4: the low half those of even depths, the high half of odd ones.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from xllm_cpu.jit.language import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    VECTOR,
    Address,
    Builder,
    Value,
    call,
    primitive,
)
from xllm_cpu.jit.vectors import INTS, broadcast, fma, lanes, load, splat, store
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH

BITS = {"fixed16": 16, "fixed8": 8, "fixed4": 4}
ROUND = 4
"""Vectors of words in a turn of the inner loop. A group is a whole number of turns."""

_HALVES = ir.VectorType(I16, 2 * WIDTH)


@primitive(types.int64)
def bits_of(b: Builder, w: Address) -> Value:
    """0 for floats."""
    return I64(BITS.get(w.element, 0))


@primitive(VECTOR)
def store_rounded(b: Builder, p: Address, x: Value) -> Value:
    """Store the nearest 16-bit integers, and return them as floats."""
    rounder = splat(b, F32(1.5 * 2**23))
    rounded = b.fadd(x, rounder)  # its low bits are now the integer
    halves = ir.VectorType(I16, WIDTH)
    b.store(b.trunc(b.bitcast(rounded, INTS), halves), p.of(I64(0), halves), align=4)
    return b.fsub(rounded, rounder)


def _add_pairs(b: Builder, total: Value, x: Value, y: Value) -> Value:
    """Add to each word the product of the low halves and that of the high ones."""
    if PAIR_PRODUCT is None:
        wide = ir.VectorType(I32, 2 * WIDTH)
        products = b.mul(b.sext(x, wide), b.sext(y, wide))
        even, odd = (
            b.shuffle_vector(products, products, lanes(range(first, 2 * WIDTH, 2)))
            for first in (0, 1)
        )
        return b.add(total, b.add(even, odd))
    name, words = PAIR_PRODUCT
    register, parts = ir.VectorType(I32, words), []
    for start in range(0, WIDTH, words):
        halves = (
            b.shuffle_vector(each, each, lanes(range(2 * start, 2 * (start + words))))
            for each in (x, y)
        )
        part = b.add(
            b.shuffle_vector(total, total, lanes(range(start, start + words))),
            call(b, name, register, *halves),
        )
        # Empty assembly hides the sum from LLVM, which would regroup the additions and run out of registers.
        parts.append(
            b.asm(ir.FunctionType(register, [register]), "", "=v,0", [part], side_effect=True)
        )
    while len(parts) > 1:
        both = lanes(range(2 * parts[0].type.count))
        parts = [
            b.shuffle_vector(*pair, both) for pair in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def fixed_tile(
    b: Builder,
    outputs: list[list[Address]],
    inputs: list[Address],
    weights: list[Address],
    depth: Value,
    group: Value,
    prefetch: Callable[[int], None],
) -> None:
    """Add the product to `outputs`. A group's sum is exact, and groups are added in order."""
    bits = BITS[weights[0].element]
    fields, groups = 16 // bits, b.udiv(depth, group)
    rounds, input_words = (
        b.udiv(group, I64(2 * fields * ROUND)),
        b.add(b.udiv(group, I64(2)), I64(1)),
    )
    sums = [[cgutils.alloca_once(b, INTS) for _ in weights] for _ in inputs]

    def multiply(xs: list[Address], ws: list[Address], word: Value) -> None:
        for field in range(fields):
            pair = b.add(b.mul(word, I64(fields)), I64(field + 1))
            for p, w in enumerate(ws):
                codes = b.load(w.of(b.mul(b.add(word, I64(1)), I64(WIDTH)), _HALVES), align=4)
                if fields > 1:
                    codes = b.and_(b.lshr(codes, _HALVES(field * bits)), _HALVES(2**bits - 1))
                for x, row_sums in zip(xs, sums, strict=True):
                    both = b.bitcast(broadcast(b, b.load(x.of(pair))), _HALVES)
                    b.store(_add_pairs(b, b.load(row_sums[p]), codes, both), row_sums[p])

    with cgutils.for_range(b, groups) as outer:
        xs = [x.moved(b.mul(outer.index, input_words)) for x in inputs]
        ws = [
            w.moved(b.mul(outer.index, b.add(b.mul(rounds, I64(ROUND * WIDTH)), I64(WIDTH))))
            for w in weights
        ]
        for total in (total for row_sums in sums for total in row_sums):
            b.store(INTS(None), total)
        prefetch(len(weights))
        with cgutils.for_range(b, rounds) as inner:
            prefetch(ROUND * len(weights))
            for word in range(ROUND):
                multiply(xs, ws, b.add(b.mul(inner.index, I64(ROUND)), I64(word)))
        for p, w in enumerate(ws):
            header = b.load(w.of(I64(0), INTS), align=4)
            scales, zeros = (
                b.bitcast(b.and_(header, INTS(-256)), FLOATS),
                b.sitofp(b.and_(header, INTS(255)), FLOATS),
            )
            for row, x, row_sums, out in zip(inputs, xs, sums, outputs, strict=True):
                value = b.fmul(
                    b.sitofp(b.load(row_sums[p]), FLOATS), splat(b, b.load(x.of(I64(0), F32)))
                )
                if fields > 1:
                    total = b.load(row.of(b.add(b.mul(groups, input_words), outer.index), F32))
                    value = fma(b, b.fneg(zeros), total, value)
                store(b, out[p], fma(b, value, scales, load(b, out[p])))
