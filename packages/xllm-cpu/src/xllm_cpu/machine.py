"""The host's vector unit, and the register tile that suits it."""

import os

from attrs import frozen
from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

CPU_NAME: str = binding.get_host_cpu_name()
FEATURES: str = binding.get_host_cpu_features().flatten()
if __cpu_features__["ASIMDDP"]:  # on Arm, LLVM's list lacks it
    FEATURES = ",".join(filter(None, [FEATURES, "+neon", "+dotprod"]))
if "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES:
    # Else, for Intel, LLVM splits `vpdpwssd` in two for a shorter latency, at half the throughput.
    FEATURES += ",+fast-dpwssd" if binding.llvm_version_info >= (19,) else ""
CONVERTS_FLOAT16 = "-f16c" not in FEATURES
HAS_AMX = "+amx-int8" in FEATURES


@frozen
class TileSize:
    """The size of the register tile on one instruction set."""

    width: int
    """The floats in a kernel's vector, which spans two or four registers."""
    rows: int
    """How many such vectors of sums fit in registers beside the tile's operands."""


@frozen
class Instruction:
    """A vector instruction that LLVM would not reliably pick by itself."""

    intrinsic: str
    words: int
    """The 32-bit words in its register."""


def _host_instruction_set() -> str:
    if "+avx512f" in FEATURES:
        return "avx512"
    if "+neon" in FEATURES:
        return "neon"
    return "avx2"


_TILE_SIZES = {
    "avx2": TileSize(width=16, rows=6),
    "avx512": TileSize(width=32, rows=12),
    "neon": TileSize(width=16, rows=6),
}
_INSTRUCTION_SET = os.environ.get("XLLM_CPU_TILES", _host_instruction_set())

WIDTH = _TILE_SIZES[_INSTRUCTION_SET].width
TILE_ROWS = _TILE_SIZES[_INSTRUCTION_SET].rows


def _first_available(**by_feature: Instruction) -> Instruction | None:
    """With Arm's tile, x86's instructions are left unused."""
    for feature, instruction in by_feature.items():
        is_ruled_out = _INSTRUCTION_SET == "neon" and "x86" in instruction.intrinsic
        if f"+{feature}" in FEATURES.split(",") and not is_ruled_out:
            return instruction
    return None


PAIR_PRODUCT = _first_available(
    avx512bw=Instruction("llvm.x86.avx512.pmaddw.d.512", words=16),
    avx2=Instruction("llvm.x86.avx2.pmadd.wd", words=8),
)
"""Multiplies 16-bit integers and adds each pair. With VNNI, LLVM fuses the running sum into it."""

BYTE_PAIR_PRODUCT = _first_available(
    avx512bw=Instruction("llvm.x86.avx512.pmaddubs.w.512", words=16),
    avx2=Instruction("llvm.x86.avx2.pmadd.ub.sw", words=8),
)
"""Multiplies unsigned by signed bytes, and adds each pair in 16 bits: too few for 8-bit codes."""

BYTE_DOT = _first_available(
    avx512vnni=Instruction("llvm.x86.avx512.vpdpbusd.512", words=16),
    avxvnni=Instruction("llvm.x86.avx512.vpdpbusd.256", words=8),
    dotprod=Instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", words=4),
)
"""Adds four products of bytes to each word. On x86 the first operand is unsigned."""

BYTE_LOOKUP = _first_available(
    avx512bw=Instruction("llvm.x86.avx512.pshuf.b.512", words=16),
    avx2=Instruction("llvm.x86.avx2.pshuf.b", words=8),
    neon=Instruction("llvm.aarch64.neon.tbl1.v16i8", words=4),
)
"""Looks each byte up in a table of 16."""
