"""What threads need to share work without the GIL. An address is the integer of an int64 array."""

import platform

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import I32, I64, Builder, Value, call, primitive


def _word(builder: Builder, address: Value, index: Value) -> Value:
    words = builder.inttoptr(address, I64.as_pointer())
    return builder.gep(words, [index])


@primitive(types.int64)
def read(builder: Builder, address: Value, index: Value) -> Value:
    return builder.load_atomic(_word(builder, address, index), "seq_cst", align=8)


@primitive(types.void)
def write(builder: Builder, address: Value, index: Value, value: Value) -> None:
    builder.store_atomic(value, _word(builder, address, index), "seq_cst", align=8)


@primitive(types.int64)
def fetch_add(builder: Builder, address: Value, index: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", _word(builder, address, index), amount, "seq_cst")


@primitive(types.void)
def pause(builder: Builder) -> None:
    """Tell the core that this is a spin loop."""
    if platform.machine() == "x86_64":
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(builder: Builder) -> None:
    """Let any other runnable thread have this core."""
    call(builder, "sched_yield", I32)


@primitive(types.void)
def invoke(builder: Builder, address: Value, *arguments: Value) -> None:
    """Call the C function at `address`, which returns nothing."""
    prototype = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, prototype.as_pointer()), arguments)
