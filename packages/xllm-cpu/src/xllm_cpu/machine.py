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

_PAIR_PRODUCTS = {
    "+avx512bw": ("llvm.x86.avx512.pmaddw.d.512", 16),
    "+avx2": ("llvm.x86.avx2.pmadd.wd", 8),
}
_CHOSEN = os.environ.get("XLLM_CPU_TILES", _HOST)

WIDTH, TILE_ROWS = _TILES[_CHOSEN]
PAIR_PRODUCT = next(
    (each for flag, each in _PAIR_PRODUCTS.items() if flag in FEATURES and _CHOSEN != "neon"), None
)
"""The instruction that multiplies pairs of 16-bit integers, and its words. With VNNI, LLVM can fuse the sum into it."""
