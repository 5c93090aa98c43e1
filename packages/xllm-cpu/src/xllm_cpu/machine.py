"""The host's vector unit, and the register tiles that suit it."""

import os

from llvmlite import binding

CPU_NAME: str = binding.get_host_cpu_name()
FEATURES: str = binding.get_host_cpu_features().flatten()
CONVERTS_FLOAT16 = "-f16c" not in FEATURES

# For each instruction set: the floats in a kernel's vector, which spans two or four registers, and
# how many such vectors of sums fit in registers beside a tile's operands.
_TILES = {"avx2": (16, 6), "avx512": (32, 12), "neon": (16, 6)}
_HOST = "avx512" if "+avx512f" in FEATURES else "neon" if "+neon" in FEATURES else "avx2"

WIDTH, TILE_ROWS = _TILES[os.environ.get("XLLM_CPU_TILES", _HOST)]
