"""The host's vector unit, and the register tile that suits it."""

import os

from attrs import frozen
from llvmlite import binding

CPU_NAME: str = binding.get_host_cpu_name()
FEATURES: str = binding.get_host_cpu_features().flatten()
CONVERTS_FLOAT16 = "-f16c" not in FEATURES


@frozen
class TileSize:
    """The size of the register tile on one instruction set."""

    width: int
    """The floats in a kernel's vector, which spans two or four registers."""
    rows: int
    """How many such vectors of sums fit in registers beside the tile's operands."""


@frozen
class PairProduct:
    """An instruction that multiplies pairs of 16-bit integers and adds each pair: `pmaddwd`.

    With VNNI, LLVM can fuse the running sum into it.
    """

    intrinsic: str
    words: int
    """The 32-bit words in its register."""


def _host_instruction_set() -> str:
    if "+avx512f" in FEATURES:
        return "avx512"
    if "+neon" in FEATURES:
        return "neon"
    return "avx2"


def _pair_product(instruction_set: str) -> PairProduct | None:
    if instruction_set == "neon":
        return None
    if "+avx512bw" in FEATURES:
        return PairProduct("llvm.x86.avx512.pmaddw.d.512", words=16)
    if "+avx2" in FEATURES:
        return PairProduct("llvm.x86.avx2.pmadd.wd", words=8)
    return None


_TILE_SIZES = {
    "avx2": TileSize(width=16, rows=6),
    "avx512": TileSize(width=32, rows=12),
    "neon": TileSize(width=16, rows=6),
}
_INSTRUCTION_SET = os.environ.get("XLLM_CPU_TILES", _host_instruction_set())

WIDTH = _TILE_SIZES[_INSTRUCTION_SET].width
TILE_ROWS = _TILE_SIZES[_INSTRUCTION_SET].rows
PAIR_PRODUCT = _pair_product(_INSTRUCTION_SET)
