"""What threads need to share work without the GIL. An address is the integer of an int64 array.

Reads acquire and writes release, so what a thread stored before a write is seen after its read.
x86 would give that for nothing, but Arm does not.
"""

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import I32, I64, Builder, Value, call, primitive

SPINS_BEFORE_YIELDING = 1024
"""Tens of microseconds. A thread that yields sooner may lose its core in the middle of a step."""
_FULL_SYSTEM = 15


def _word(builder: Builder, address: Value, index: Value) -> Value:
    words = builder.inttoptr(address, I64.as_pointer())
    return builder.gep(words, [index])


@primitive(types.int64)
def read(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load_atomic(_word(builder, address, index), "acquire", align=8)


@primitive(types.void)
def write(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.store_atomic(value, _word(builder, address, index), "release", align=8)


@primitive(types.int64)
def fetch_add(builder: Builder, address: Value, index: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", _word(builder, address, index), amount, "acq_rel")


@primitive(types.boolean)
def compare_and_swap(
    builder: Builder, address: Value, index: Value, expected: Value, value: Value
) -> Value:
    """Write `value` if the word is still `expected`, and say whether it was."""
    outcome = builder.cmpxchg(_word(builder, address, index), expected, value, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@primitive(types.int64)
def spin(builder: Builder, spins: Value) -> Value:
    """One turn of a waiting loop, and the count of turns. After a while, it gives up the core."""
    is_short = builder.icmp_signed("<", spins, I64(SPINS_BEFORE_YIELDING))
    with builder.if_else(is_short) as (short, long):
        with short:
            _pause(builder)
        with long:
            call(builder, "sched_yield", I32)
    return builder.add(spins, I64(1))


def _pause(builder: Builder) -> None:
    architecture = builder.module.triple.partition("-")[0]
    if architecture == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif architecture in ("aarch64", "arm64"):  # whose `yield` does nothing on most cores
        call(builder, "llvm.aarch64.isb", ir.VoidType(), I32(_FULL_SYSTEM))


@primitive(types.boolean)
def poll(builder: Builder, descriptors: Value, count: Value, milliseconds: Value) -> Value:
    """C's `poll`: whether anything has happened to these `pollfd`s within the time."""
    ready = call(builder, "poll", I32, descriptors, count, builder.trunc(milliseconds, I32))
    return builder.icmp_signed(">", ready, I32(0))


@primitive(types.void)
def invoke(builder: Builder, address: Value, *arguments: Value) -> None:
    """Call the C function at `address`, which returns nothing."""
    prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, prototype.as_pointer()), arguments)
