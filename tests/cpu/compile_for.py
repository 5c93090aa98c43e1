"""Print an integer product's assembly for another x86 CPU, without running it.

usage: compile_for.py NAME FEATURES [PANELS [ROWS [amx]]], as in: znver4 +avx512bw,... fixed4 uint8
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


def assembly(panel_element="fixed16", row_element="int32", unit="vectors"):
    import numba

    from xllm_cpu.jit import pipeline
    from xllm_cpu.jit.amx import amx_matmul
    from xllm_cpu.jit.language import PointerType
    from xllm_cpu.jit.matmul import Shape, matmul

    out = PointerType("float32")
    rows = PointerType(row_element)
    panels = PointerType(panel_element)
    shape = numba.typeof(Shape(1, 1, 1, 1))
    signature = numba.void(out, rows, numba.int64, panels, shape, numba.boolean, panels)

    lowered = (amx_matmul if unit == "amx" else matmul).get_compile_result(signature)
    program = pipeline._optimize(pipeline.entry_program(lowered, by_value=0))
    return pipeline._target_machine().emit_assembly(program)


pretend_to_be(*sys.argv[1:3])
print(assembly(*sys.argv[3:]))
