"""Print the integer tile's assembly for another x86 CPU, without running it.

usage: compile_for.py NAME FEATURES
"""

import os
import sys
from types import SimpleNamespace

from llvmlite import binding


def pretend_to_be(name, features):
    os.environ["NUMBA_CPU_NAME"] = name
    os.environ["NUMBA_CPU_FEATURES"] = features
    binding.get_host_cpu_name = lambda: name
    binding.get_host_cpu_features = lambda: SimpleNamespace(flatten=lambda: features)


def assembly():
    import numba

    from xllm_cpu.jit.language import PointerType
    from xllm_cpu.jit.matmul import Shape, matmul

    out = PointerType("float32")
    rows = PointerType("int32")
    panels = PointerType("fixed16")
    shape = numba.typeof(Shape(1, 1, 1, 1))
    signature = (out, rows, numba.int64, panels, shape, numba.boolean, panels)
    matmul.compile(signature)
    return matmul.inspect_asm(signature)


pretend_to_be(*sys.argv[1:])
print(assembly())
