"""Weights as the matmul kernel reads them.

Quantized codes are packed into 32-bit words, 16 for each output and step of the kernel's loop. A
step's inputs are cut into planes of 32. Word `w` holds inputs `2w` and `2w + 1` of every plane, one
in each half, so that a shift and a mask give a pair of 16-bit floats where a tensor core wants it.
A thread takes every fourth word, so the 16 are stored as a transposed 4 x 4 square.

A group's scale and zero are one word: a float32 with the zero in its low byte. The scale is
relative to the largest of its row, so it neither overflows nor underflows in float16.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Quantized, Target, ceil_div

PLANE = 32
STEP_WORDS = PLANE // 2
OUTPUT_UNIT = 128
"""Outputs are padded to a multiple of this, the widest tile."""
NATIVE_FP8 = "native_fp8"
"""The format of FP8 codes that tensor cores multiply as they are."""
STEP_INPUTS = {None: 64, "int8": 64, "fp8": 64, "int4": 128, "mxfp4": 128, NATIVE_FP8: 128}
"""For each format, the inputs in a step of the kernel's loop."""

_INPUT_UNIT = 16  # rows of activations are read 16 bytes at a time
_WHOLE_ROW = 1 << 30


class Packed(NamedTuple):
    """A stack of matrices on the device, padded with zeros to whole tiles and steps."""

    format: str | None
    """The kind of code, `NATIVE_FP8`, or `None` if it is not quantized."""
    values: Tensor
    """`[matrices, steps, outputs, 16]` words, or else `[matrices, outputs, inputs]`."""
    groups: Tensor
    """`[matrices, groups, outputs]` words."""
    group: int
    """The inputs in a group, a power of two."""
    row_scales: Tensor
    """`[matrices, outputs]`, float32."""
    columns: Tensor | None
    """The input that each column multiplies, unless the activations can be read as they are."""
    outputs: int
    """Without the padding."""

    @property
    def step(self) -> int:
        return STEP_INPUTS[self.format]

    @property
    def group_shift(self) -> int:
        return self.group.bit_length() - 1


def pack(
    target: Target, weight: Tensor | Quantized, *, gated: bool = False, native: bool = False
) -> Packed:
    """A matrix or a stack of them. `gated` interleaves the rows of the two halves."""
    if isinstance(weight, Quantized):
        return _pack_codes(target, weight, gated, NATIVE_FP8 if native else weight.kind)

    outputs, inputs = weight.shape[-2:]
    values = arrange_rows(weight.to(target.device), gated)
    values = functional.pad(values, (0, -inputs % STEP_INPUTS[None])).contiguous()  # a copy
    row_scales = values.new_ones(values.shape[:2], dtype=torch.float32)
    no_groups = values.new_empty(1, dtype=torch.int32)
    columns = _input_columns(torch.arange(inputs), target)
    return Packed(None, values, no_groups, _WHOLE_ROW, row_scales, columns, outputs)


def arrange_rows(rows: Tensor, gated: bool) -> Tensor:
    """`[..., outputs, width]` as `[matrices, padded outputs, width]`, in the kernel's order."""
    rows = rows.reshape(-1, *rows.shape[-2:])
    if gated:
        rows = torch.unflatten(rows, 1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pad(rows, (0, 0, 0, -rows.shape[1] % OUTPUT_UNIT))


def input_places(weight: Quantized) -> Tensor:
    """For each input, the packed column that multiplies it."""
    places, _ = _padded_columns(weight)
    return places if weight.order is None else places[weight.order.argsort()]


def _padded_columns(weight: Quantized) -> tuple[Tensor, int]:
    """Where each column goes when groups are padded to whole planes, and their size then."""
    inputs = weight.shape[-1]
    size = min(weight.group, inputs)
    padded_size = ceil_div(size, PLANE) * PLANE
    columns = torch.arange(inputs)
    return columns // size * padded_size + columns % size, padded_size


def _pack_codes(target: Target, weight: Quantized, gated: bool, format: str) -> Packed:
    outputs, inputs = weight.shape[-2:]
    places, padded_size = _padded_columns(weight)
    used = int(places[-1]) + 1
    width = used + -used % STEP_INPUTS[format]

    # Groups are cut into equal parts whose size is a power of two.
    group = _WHOLE_ROW if weight.group >= inputs else math.gcd(padded_size, _WHOLE_ROW)
    last_group = weight.scales.shape[-1] - 1
    sources = (torch.arange(0, width, group) // padded_size).clamp(max=last_group)
    scales = arrange_rows(weight.scales[..., sources].to(target.device), gated)
    zeros = arrange_rows(weight.zeros[..., sources].to(target.device), gated)
    groups, row_scales = _group_words(scales, zeros)

    matrices = []
    places_on_device = places.to(target.device)
    all_codes = weight.codes.view(torch.uint8).reshape(-1, outputs, inputs)
    for codes, own_zeros in zip(all_codes, zeros, strict=True):  # one by one, to save memory
        padded = own_zeros.repeat_interleave(min(group, width), dim=1)[:, :width].contiguous()
        padded[:, places_on_device] = arrange_rows(codes.to(target.device), gated)[0]
        matrices.append(_code_words(padded, format))

    columns = torch.zeros(used, dtype=torch.int64)
    columns[input_places(weight)] = torch.arange(inputs)
    values = torch.stack(matrices)
    return Packed(
        format, values, groups, group, row_scales, _input_columns(columns, target), outputs
    )


def _group_words(scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The word of each group, and the scale of each row."""
    row_scales = scales.abs().amax(-1).clamp(min=1e-30)
    bits = (scales / row_scales[..., None]).view(torch.int32)
    rounded = (bits + 0x80 - zeros) & ~0xFF  # so that with the zero it is the nearest float
    words = torch.where(scales == 0, 0, rounded) | zeros
    return words.transpose(1, 2).contiguous(), row_scales


def _code_words(codes: Tensor, format: str) -> Tensor:
    """From `[outputs, inputs]` codes, a byte each."""
    if format == NATIVE_FP8:
        return codes.view(torch.float8_e4m3fn)

    planes = torch.unflatten(codes, 1, (-1, STEP_INPUTS[format] // PLANE, PLANE))
    if planes.shape[2] == 4:
        planes = planes[:, :, 0::2] | (planes[:, :, 1::2] << 4)
    halves = planes.permute(1, 0, 3, 2).contiguous()  # [steps, outputs, 32, 2 bytes]
    words = halves.flatten(2).view(torch.int32)
    return torch.unflatten(words, 2, (4, 4)).transpose(2, 3).flatten(2)


def _input_columns(columns: Tensor, target: Target) -> Tensor | None:
    """Padded to whole loads. Padding repeats input 0, and meets weights that are 0."""
    columns = functional.pad(columns, (0, -len(columns) % _INPUT_UNIT))
    is_identity = columns.equal(torch.arange(len(columns)))
    return None if is_identity else columns.to(target.device)
