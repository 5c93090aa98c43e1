"""Print the projection kernel's assembly for another x86 CPU, without running it: `compile_for.py NAME FEATURES`."""

import os
import sys
from types import SimpleNamespace

from llvmlite import binding

name, features = os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"] = sys.argv[1:]
binding.get_host_cpu_name = lambda: name
binding.get_host_cpu_features = lambda: SimpleNamespace(flatten=lambda: features)


def assembly():
    import numba

    from xllm_cpu.jit.language import PointerType
    from xllm_cpu.jit.tiles import product

    floats, words, weights, number = *map(PointerType, ("float32", "int32", "fixed16")), numba.int64
    shape = numba.types.UniTuple(number, 4)
    product.compile(signature := (floats, words, number, weights, shape, numba.boolean, weights))
    return product.inspect_asm(signature)


print(assembly())
