"""What threads need to share work without the GIL. Addresses are plain integers, of int64 words."""

import platform

from llvmlite import ir
from numba import types

from xllm_cpu.jit.language import I32, I64, Builder, Value, call, primitive


def _word(b: Builder, address: Value, index: Value) -> Value:
    return b.gep(b.inttoptr(address, I64.as_pointer()), [index])


@primitive(types.int64)
def read(b: Builder, address: Value, index: Value) -> Value:
    return b.load_atomic(_word(b, address, index), "seq_cst", 8)


@primitive(types.void)
def write(b: Builder, address: Value, index: Value, value: Value) -> None:
    b.store_atomic(value, _word(b, address, index), "seq_cst", 8)


@primitive(types.int64)
def fetch_add(b: Builder, address: Value, index: Value, amount: Value) -> Value:
    return b.atomic_rmw("add", _word(b, address, index), amount, "seq_cst")


@primitive(types.void)
def pause(b: Builder) -> None:
    """Tell the core that this is a spin loop."""
    if platform.machine() == "x86_64":
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def give_way(b: Builder) -> None:
    """Let any other runnable thread have this core."""
    call(b, "sched_yield", I32)


@primitive(types.void)
def invoke(b: Builder, address: Value, *arguments: Value) -> None:
    b.call(
        b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()),
        arguments,
    )
