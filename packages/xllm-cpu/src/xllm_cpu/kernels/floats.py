"""Runs of float32 values, of any length."""

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.machine import WIDTH


@function
def copy_floats(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, WIDTH):
        store_part(target + i, load_part(source + i, count - i), count - i)
