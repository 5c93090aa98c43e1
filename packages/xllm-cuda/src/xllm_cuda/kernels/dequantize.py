"""Packed codes to 16-bit floats, two at a time and without a conversion. See `packing`.

A *pair* is an int32 with a 16-bit float in each half. Triton has no such type, so the three
instructions that work on pairs are written in PTX.
"""

import triton.language as tl

from xllm_cuda import packing
from xllm_cuda.kernels import kernel

_PLANE = tl.constexpr(packing.PLANE)
_STEP_WORDS = tl.constexpr(packing.STEP_WORDS)
_BOTH = tl.constexpr(0x0001_0001)
"""Times this, a 16-bit pattern is in both halves of a word."""
_SIGNS = tl.constexpr(~0x7FFF_7FFF)


@kernel
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """`a * b + c`, of pairs."""
    TYPE: tl.constexpr = "bf16x2" if HALF.is_bf16() else "f16x2"
    PTX: tl.constexpr = "fma.rn." + TYPE + " $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@kernel
def _and_xor(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`(a & b) ^ c` in one instruction. With two constants, the compiler would use two."""
    PTX: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0x6a;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@kernel
def _twice(values: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """A float32 as both halves of a pair."""
    TYPE: tl.constexpr = "bf16x2" if HALF.is_bf16() else "f16x2"
    PTX: tl.constexpr = "cvt.rn." + TYPE + ".f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(PTX, "=r,f", [values], tl.int32, is_pure=True, pack=1)


@kernel
def _integers(
    words: tl.tensor, zeros: tl.tensor, BITS: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The lowest code of each half, less its zero, as a pair.

    Put in the mantissa of `BASE`, whose last place is 1, a code adds itself to that float.
    """
    MANTISSA: tl.constexpr = HALF.fp_mantissa_width
    ONE: tl.constexpr = (HALF.exponent_bias << MANTISSA) * _BOTH
    BASE: tl.constexpr = ONE + (MANTISSA << MANTISSA) * _BOTH
    if BITS <= MANTISSA:
        codes = _and_xor(words, (2**BITS - 1) * _BOTH, BASE)
        offsets = zeros * _BOTH + (BASE | _SIGNS)
    else:  # bfloat16 holds 7 bits. The eighth chooses whether 256 or 128 is taken away.
        low = _and_xor(words, 0x7F * _BOTH, BASE)
        high = _and_xor(words, 0x80 * _BOTH, BASE | 0x80 * _BOTH | _SIGNS)
        codes = _fma(low, ONE, high, HALF)
        offsets = _twice((128 - zeros).to(tl.float32), HALF)
    return _fma(codes, ONE, offsets, HALF)


@kernel
def _small_floats(
    words: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The lowest FP8 or FP4 code of each half as a pair, too small by the difference in bias."""
    PLACE: tl.constexpr = HALF.fp_mantissa_width - MANTISSA
    magnitudes = (words & (2 ** (BITS - 1) - 1) * _BOTH) << PLACE
    return _and_xor(words << (16 - BITS), _SIGNS, magnitudes)


@kernel
def load_weights(
    values: tl.tensor,
    groups: tl.tensor,
    step: tl.tensor,
    outputs: tl.tensor,
    group_shift: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One step of some rows of a weight, without those rows' scales.

    `values` and `groups` point at each row's first word, in a matrix of so many `outputs`.
    """
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    BITS: tl.constexpr = 4 if FORMAT == "int4" or FORMAT == "mxfp4" else 8
    PLANES: tl.constexpr = 16 // BITS
    ROWS: tl.constexpr = values.shape[0]

    words = tl.load(values[:, None] + step * outputs * _STEP_WORDS + tl.arange(0, _STEP_WORDS))
    words = words.reshape(ROWS, 4, 4).permute(0, 2, 1).reshape(ROWS, _STEP_WORDS)
    planes = words[:, None, :] >> (tl.arange(0, PLANES) * BITS)[None, :, None]
    plane_starts = (step * PLANES + tl.arange(0, PLANES)[None, :]) * _PLANE
    groups = tl.load(groups[:, None] + (plane_starts >> group_shift) * outputs)[:, :, None]
    scales = groups.to(tl.float32, bitcast=True)

    if FORMAT == "int4" or FORMAT == "int8":
        pairs = _integers(planes, groups & 0xFF, BITS, HALF)
    else:
        MANTISSA: tl.constexpr = 3 if FORMAT == "fp8" else 1
        BIAS: tl.constexpr = 7 if FORMAT == "fp8" else 1
        pairs = _small_floats(planes, BITS, MANTISSA, HALF)
        scales *= 2.0 ** (HALF.exponent_bias - BIAS)

    if not DTYPE.is_fp32():
        pairs = _fma(pairs, _twice(scales, HALF), _SIGNS, HALF)  # plus minus zero
    weights = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(HALF, bitcast=True)
    if DTYPE.is_fp32():
        weights = weights.to(tl.float32) * scales
    return weights.reshape(ROWS, PLANES * _PLANE)
