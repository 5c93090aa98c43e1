"""Weights into panels, and rows of a table back out of them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Quantized
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.fixed import ROUND, bits_of
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, lane
from xllm_cpu.kernels.rounding import round_row, row_words
from xllm_cpu.launcher import Argument, Kernel, Launcher, Tagged
from xllm_cpu.machine import PAIR_PRODUCT, WIDTH
from xllm_cpu.memory import WeightStore

_LONGEST_GROUP = 256


@function
def _transpose(panel: Pointer, source: Pointer, rows: int, depth: int) -> None:
    for first in range(0, depth, 64):  # what is being transposed stays in the first cache level
        for row in range(rows):
            values, target = at(source, row), panel + lane(panel, row)
            for k in range(first, min(first + 64, depth)):
                target[k * WIDTH] = values[k]


def _pack_floats(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    packed, weight, depth = arguments[0]
    _transpose(at(packed, start // WIDTH), at(weight, start), stop - start, depth)


def _pack_rounded(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    packed, weight, depth, group, vectors, all_wide, all_rounded = arguments[0]
    wide, rounded = at(all_wide, thread), at(all_rounded, thread * WIDTH)
    for row in range(stop - start):
        source = at(weight, start + row)
        for k in range(depth):
            wide[k] = source[k]
        round_row(at(rounded, row), wide, depth, group, np.bool_(True))
    _transpose(at(packed, start // WIDTH), rounded, stop - start, vectors)


def _pack_codes(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    packed, codes, scales, zeros, depth, group, stored_group = arguments[0]
    bits = bits_of(packed)
    for row in range(start, stop):
        source, target = at(codes, row), at(packed, row // WIDTH) + row % WIDTH
        for first in range(0, depth, group):
            scale = np.float32(at(scales, row)[first // stored_group]).view(np.int32)
            target[0] = scale + 128 & ~255 | at(zeros, row)[first // stored_group]
            for k in range(first, first + group, 32 // bits):
                word, target = 0, target + WIDTH
                for i in range(32 // bits):
                    word |= source[k + i] << i % 2 * 16 + i // 2 * bits
                target[0] = word
            target = target + WIDTH


def _look_up(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, tokens, first, count, packed, depth, group = arguments[0]
    bits = bits_of(packed)
    for row in range(start, stop):
        token, target = tokens[row] - first, at(out, row)
        source, held = at(packed, token // WIDTH) + lane(packed, token % WIDTH), 0 <= token < count
        for k in range(depth):
            if bits == 0 or not held:
                target[k] = float(source[k * WIDTH]) if held else 0.0
                continue
            header, word = (
                int(source[k // group * (group * bits // 32 + 1) * WIDTH]),
                k * bits // 32 + k // group + 1,
            )
            code = int(source[word * WIDTH]) >> k % 2 * 16 + k // 2 * bits % 16 & 2**bits - 1
            code = np.int16(code) if bits == 16 else code - (header & 255)
            target[k] = code * np.int32(header & ~255).view(np.float32)


def _group(weight: Tensor | Quantized) -> int | None:
    """The size of the tile's groups, if any suits the weight's own."""
    depth, (bits, stored) = (
        weight.shape[-1],
        (weight.bits, weight.group) if isinstance(weight, Quantized) else (16, None),
    )
    unit = max(ROUND * 32 // bits, WIDTH)
    if stored is None or stored >= depth:
        return -(-depth // (unit * -(-depth // _LONGEST_GROUP))) * unit
    return next((size for size in range(_LONGEST_GROUP, 0, -unit) if stored % size == 0), None)


def packs(weight: Tensor | Quantized) -> bool:
    return _group(weight) is not None


class Panels:
    """One matrix or a stack. The last panel of each is filled up with zeros.

    Quantized weights stay integers, and 16-bit floats become integers where that is faster.
    """

    def __init__(self, launch: Launcher, store: WeightStore, weight: Tensor | Quantized) -> None:
        self._launch, (self.matrices, self.outputs, self.inputs) = launch, (1, *weight.shape)[-3:]
        self.count, self.group, self.depth = -(-self.outputs // WIDTH), 0, self.inputs
        if isinstance(weight, Tensor) and not (PAIR_PRODUCT and weight.itemsize == 2):
            packed = store.take((self.matrices * self.count, self.depth, WIDTH), weight.dtype)
            self.packed = Tagged(packed, str(weight.dtype))
            self._pack(_pack_floats, [weight], self.inputs)
            return
        bits, self.group = weight.bits if isinstance(weight, Quantized) else 16, _group(weight) or 0
        self.depth = -(-self.inputs // self.group) * self.group
        vectors = self.depth * bits // 32 + self.depth // self.group
        self.packed = Tagged(
            store.take((self.matrices * self.count, vectors, WIDTH), torch.int32), f"fixed{bits}"
        )
        if isinstance(weight, Quantized):
            codes = (
                functional.pad(weight.codes, (0, spare))
                if (spare := self.depth - self.inputs)
                else weight.codes
            )
            self._pack(
                _pack_codes,
                [codes, weight.scales, weight.zeros],
                self.inputs,
                self.group,
                weight.group,
            )
        else:
            wide = torch.empty(launch.threads, self.inputs, dtype=torch.float32)
            rounded = torch.empty(
                launch.threads * WIDTH, row_words(self.inputs, self.group), dtype=torch.int32
            )
            self._pack(_pack_rounded, [weight], self.inputs, self.group, vectors, wide, rounded)

    def rows(self, tokens: Tensor, first: int) -> Tensor:
        out = torch.empty(len(tokens), self.inputs, dtype=torch.float32)
        self._launch(
            _look_up,
            out,
            tokens,
            first,
            self.outputs,
            self.packed,
            self.inputs,
            self.group,
            rows=len(tokens),
        )
        return out

    def _pack(self, kernel: Kernel, sources: list[Tensor], *rest: Argument) -> None:
        stacks = (source.contiguous().view(self.matrices, self.outputs, -1) for source in sources)
        for panels, *matrix in zip(
            torch.split(self.packed.tensor, self.count), *stacks, strict=True
        ):
            target = Tagged(panels, self.packed.element)
            self._launch(kernel, target, *matrix, *rest, rows=self.outputs, rows_per_task=WIDTH)
