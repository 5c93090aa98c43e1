"""ggml's types of tensor, read into floats or into `Quantized` with the very same values.

A row is a series of blocks of 32 weights, or of 256 in the K-quants. Each function below takes
`[outputs, blocks, bytes]`.
"""

from collections.abc import Callable

import gguf
import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import Quantized, ceil_div
from xllm.backend.quantized import BlockCode, Code
from xllm.checkpoint.quantize import Matrix, joined
from xllm.checkpoint.tensor_files import Entry

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_WEIGHTS_AT_ONCE = 1 << 20  # so that the passes stay in the cache


def is_kept(kind: str) -> bool:
    """Whether a matrix of this type is read without widening."""
    return kind in FLOAT_TYPES or kind in _READERS


def read_entry(entry: Entry) -> Matrix:
    return decode(entry.content(), entry.dtype, entry.shape)


def decode(content: Tensor, kind: str, shape: tuple[int, ...]) -> Matrix:
    """A tensor from its bytes. Raises `NotImplementedError` for a type that is not weights."""
    if kind in FLOAT_TYPES:
        return content.view(FLOAT_TYPES[kind]).view(shape)

    ggml_type = gguf.GGMLQuantizationType[kind]
    rows = content.view(*shape[:-1], -1)
    if kind not in _READERS or len(shape) != 2:
        return torch.from_numpy(gguf.dequantize(rows.numpy(), ggml_type))

    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    parts = torch.split(rows.view(len(rows), -1, block_bytes), ceil_div(_WEIGHTS_AT_ONCE, shape[1]))
    matrix = joined([_READERS[kind](part) for part in parts])
    assert matrix is not None
    return matrix


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacked fields. Each `run` of bytes gives its lowest fields first, and then the next."""
    runs = torch.unflatten(packed.contiguous(), -1, (-1, run))
    mask = (1 << bits) - 1
    return torch.stack([(runs >> shift) & mask for shift in range(0, 8, bits)], -2).flatten(2)


def _half(pairs: Tensor) -> Tensor:
    """The float16 in each pair of bytes."""
    return pairs.contiguous().view(torch.float16).flatten(1).float()


def _quantized(kind: Code | BlockCode, codes: Tensor, scale: Tensor, zero: int) -> Quantized:
    scales = _half(scale)
    return Quantized(
        kind=kind,
        codes=codes.flatten(1),
        scales=scales,
        zeros=torch.full(scales.shape, zero, dtype=torch.uint8),
        group=codes.shape[-1],
    )


def _with_minimums(
    kind: BlockCode, codes: Tensor, scales: Tensor, sub_scales: Tensor, sub_minimums: Tensor
) -> Quantized:
    """`scales` has a block's scale and then its minimum."""
    return evolve(
        _quantized(kind, codes, scales[..., :2], zero=0),
        minimums=_half(scales[..., 2:]),
        sub_scales=sub_scales.flatten(1).view(torch.int8),
        sub_minimums=sub_minimums.flatten(1),
    )


def _with_offset(kind: BlockCode, codes: Tensor, scales: Tensor) -> Quantized:
    """A K-quant with one sub-block in a block. This type adds its minimum, and those subtract."""
    ones = torch.ones(*codes.shape[:2], 1, dtype=torch.uint8)
    matrix = _with_minimums(kind, codes, scales, ones, ones)
    return evolve(matrix, minimums=-_half(scales[..., 2:]))


def _five_bits(packed: Tensor) -> Tensor:
    high, low = packed.split_with_sizes([4, 16], -1)
    return _fields(low, 4, run=16) | (_fields(high, 1, run=1) << 4)


def _six_bit_pairs(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The eight sub-scales and eight sub-minimums that share 12 bytes."""
    scales, minimums, nibbles = packed.chunk(3, -1)
    later_scales = (nibbles & 15) | ((scales >> 6) << 4)
    later_minimums = (nibbles >> 4) | ((minimums >> 6) << 4)
    return (
        torch.cat([scales & 63, later_scales], -1),
        torch.cat([minimums & 63, later_minimums], -1),
    )


def _q8_0(blocks: Tensor) -> Quantized:
    return _quantized("int8", blocks[..., 2:] ^ 128, blocks[..., :2], zero=128)


def _q4_0(blocks: Tensor) -> Quantized:
    return _quantized("int4", _fields(blocks[..., 2:], 4, run=16), blocks[..., :2], zero=8)


def _q5_0(blocks: Tensor) -> Quantized:
    return _quantized("q5_0", _five_bits(blocks[..., 2:]), blocks[..., :2], zero=16)


def _q4_1(blocks: Tensor) -> Quantized:
    return _with_offset("q4_k", _fields(blocks[..., 4:], 4, run=16), blocks[..., :4])


def _q5_1(blocks: Tensor) -> Quantized:
    return _with_offset("q5_k", _five_bits(blocks[..., 4:]), blocks[..., :4])


def _q2_k(blocks: Tensor) -> Quantized:
    nibbles, codes, scales = blocks.split_with_sizes([16, 64, 4], -1)
    return _with_minimums("q2_k", _fields(codes, 2, run=32), scales, nibbles & 15, nibbles >> 4)


def _q3_k(blocks: Tensor) -> Quantized:
    high, low, sub_low, sub_high, scale = blocks.split_with_sizes([32, 64, 8, 4, 2], -1)
    codes = _fields(low, 2, run=32) | (_fields(high, 1, run=32) << 2)
    sub_scales = _fields(sub_low, 4, run=8) | (_fields(sub_high, 2, run=4) << 4)
    signed = sub_scales.flatten(1).view(torch.int8) - 32
    return evolve(_quantized("q3_k", codes, scale, zero=4), sub_scales=signed)


def _q4_k(blocks: Tensor) -> Quantized:
    scales, pairs, codes = blocks.split_with_sizes([4, 12, 128], -1)
    return _with_minimums("q4_k", _fields(codes, 4, run=32), scales, *_six_bit_pairs(pairs))


def _q5_k(blocks: Tensor) -> Quantized:
    scales, pairs, high, low = blocks.split_with_sizes([4, 12, 32, 128], -1)
    codes = _fields(low, 4, run=32) | (_fields(high, 1, run=32) << 4)
    return _with_minimums("q5_k", codes, scales, *_six_bit_pairs(pairs))


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, sub_scales, scale = blocks.split_with_sizes([128, 64, 16, 2], -1)
    codes = _fields(low, 4, run=64) | (_fields(high, 2, run=32) << 4)
    signed = sub_scales.flatten(1).view(torch.int8)
    return evolve(_quantized("q6_k", codes, scale, zero=32), sub_scales=signed)


_READERS: dict[str, Callable[[Tensor], Quantized]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
