"""Integer dot products on vectors of `WIDTH` 32-bit words, in the host's own instructions."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from xllm_cpu.jit.language import I8, I16, I32, INTS, Builder, Value, call
from xllm_cpu.jit.vectors import concatenate, select_lanes
from xllm_cpu.machine import (
    BYTE_DOT,
    BYTE_LOOKUP,
    BYTE_PAIR_PRODUCT,
    PAIR_PRODUCT,
    WIDTH,
    Instruction,
)

BYTE_DOT_IS_SIGNED = BYTE_DOT is not None and "sdot" in BYTE_DOT.intrinsic
"""Whether `dot_bytes` takes its first operand as signed, like the second."""


def as_lanes(builder: Builder, x: Value, kind: ir.IntType) -> Value:
    """The same bits, as a vector of `kind`."""
    bits = x.type.count * x.type.element.width
    return builder.bitcast(x, ir.VectorType(kind, bits // kind.width))


def dot_pairs(builder: Builder, total: Value, x: Value, y: Value) -> Value:
    """Add to each word of `total` the product of the low halves and that of the high ones."""
    if PAIR_PRODUCT is None:
        wide = ir.VectorType(I32, 2 * WIDTH)
        x, y = (builder.sext(as_lanes(builder, each, I16), wide) for each in (x, y))
        products = builder.mul(x, y)
        even = select_lanes(builder, products, range(0, 2 * WIDTH, 2))
        odd = select_lanes(builder, products, range(1, 2 * WIDTH, 2))
        return builder.add(total, builder.add(even, odd))

    return _multiply_and_add(builder, PAIR_PRODUCT, I16, I32, total, x, y)


def dot_byte_pairs(builder: Builder, total: Value, x: Value, y: Value) -> Value:
    """Add to each half word of `total` two products of an unsigned and a signed byte."""
    assert BYTE_PAIR_PRODUCT
    return _multiply_and_add(builder, BYTE_PAIR_PRODUCT, I8, I16, total, x, y)


def dot_bytes(builder: Builder, total: Value, x: Value, y: Value) -> Value:
    """Add to each word of `total` four products of bytes."""
    assert BYTE_DOT
    intrinsic = BYTE_DOT.intrinsic
    operand = I8 if BYTE_DOT_IS_SIGNED else I32  # as the intrinsic is declared

    def dot(total: Value, *factors: Value) -> Value:
        operands = [as_lanes(builder, each, operand) for each in factors]
        return _opaque(builder, call(builder, intrinsic, total.type, total, *operands))

    return _by_register(builder, BYTE_DOT, dot, total, x, y)


def look_up(builder: Builder, table: Sequence[int], indices: Value) -> Value:
    """Replace each byte, which is below 16, by that entry of the table."""
    if BYTE_LOOKUP is None:
        indices = as_lanes(builder, indices, I8)
        found = indices.type(None)
        for index, entry in enumerate(table):
            is_entry = builder.icmp_unsigned("==", indices, indices.type(index))
            found = builder.select(is_entry, indices.type(entry), found)
        return builder.bitcast(found, INTS)

    intrinsic = BYTE_LOOKUP.intrinsic
    register = ir.VectorType(I8, 4 * BYTE_LOOKUP.words)
    tables = register(list(table) * (register.count // len(table)))

    def shuffle(indices: Value) -> Value:
        return call(builder, intrinsic, register, tables, builder.bitcast(indices, register))

    return _by_register(builder, BYTE_LOOKUP, shuffle, indices)


def _multiply_and_add(
    builder: Builder,
    instruction: Instruction,
    factor_kind: ir.IntType,
    sum_kind: ir.IntType,
    *vectors: Value,
) -> Value:
    def add_products(total: Value, *factors: Value) -> Value:
        before = as_lanes(builder, total, sum_kind)
        operands = [as_lanes(builder, each, factor_kind) for each in factors]
        products = call(builder, instruction.intrinsic, before.type, *operands)
        return _opaque(builder, builder.add(before, products))

    return _by_register(builder, instruction, add_products, *vectors)


def _by_register(
    builder: Builder, instruction: Instruction, emit: Callable[..., Value], *vectors: Value
) -> Value:
    """Cut the vectors into the instruction's registers, `emit` on each, and join the results."""
    vectors = tuple(builder.bitcast(each, INTS) for each in vectors)
    registers = []
    for start in range(0, WIDTH, instruction.words):
        lanes = range(start, start + instruction.words)
        result = emit(*(select_lanes(builder, each, lanes) for each in vectors))
        registers.append(as_lanes(builder, result, I32))

    while len(registers) > 1:
        neighbours = zip(registers[::2], registers[1::2], strict=True)
        registers = [concatenate(builder, low, high) for low, high in neighbours]
    return registers[0]


def _opaque(builder: Builder, register: Value) -> Value:
    """A sum behind empty assembly.

    LLVM would otherwise regroup the additions and load ahead, and run out of registers.
    """
    prototype = ir.FunctionType(register.type, [register.type])
    register_class = "w" if BYTE_DOT_IS_SIGNED else "v"  # Arm's name for vectors, or x86's
    return builder.asm(
        prototype, "", f"={register_class},0,~{{memory}}", [register], side_effect=True
    )
