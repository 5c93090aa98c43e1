"""Rows of floats as groups of 16-bit integers, laid out as `jit.fixed` describes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.fixed import store_rounded
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import as_floats, at
from xllm_cpu.jit.vectors import fma, load_part, max_of, maximum, splat, sum_of
from xllm_cpu.launcher import Launcher
from xllm_cpu.machine import WIDTH

# The longest that a group may be as a vector. By Cauchy-Schwarz, two such have a product that fits 32 bits.
_LENGTH = 46_000.0
_LARGEST = 32_767.0
_LEAST_SCALE = 2.0**-100


@function
def round_row(target: Pointer, row: Pointer, depth: int, group: int, by_twos: np.bool_) -> None:
    """With scales that are powers of two, all but the smallest 16-bit floats stay exact."""
    groups, words = (depth + group - 1) // group, group // 2 + 1
    for g in range(groups):
        source, count = row + g * group, min(group, depth - g * group)
        squares, peaks, total = splat(0.0), splat(0.0), splat(0.0)
        for i in range(0, count, WIDTH):
            value = load_part(source + i, count - i)
            squares, peaks = fma(value, value, squares), maximum(value * value, peaks)
        by_length = math.sqrt(sum_of(squares)) / _LENGTH  # NaN if any is, and stays so
        least = math.sqrt(max_of(peaks)) / _LARGEST + _LEAST_SCALE
        scale = np.float32(least if by_length < least else by_length)
        if by_twos and math.isfinite(scale):
            scale = np.uint32(np.float32(scale).view(np.uint32) + 0x7FFFFF & 0x7F800000).view(
                np.float32
            )
        for i in range(0, group, WIDTH):
            value = load_part(source + i, count - i) * (1.0 / scale)
            total = total + store_rounded(target + g * words + 1 + i // 2, value)
        as_floats(target)[g * words], as_floats(target)[groups * words + g] = (
            scale,
            sum_of(total) * scale,
        )


def _round(arguments: Any, start: int, stop: int, head: int, thread: int) -> None:
    out, out_step, x, x_step, depth, group = arguments[0]
    for row in range(start, stop):
        round_row(
            at(out, row) + head * out_step,
            at(x, row) + head * x_step,
            depth,
            group,
            np.bool_(False),
        )


def row_words(depth: int, group: int) -> int:
    return -(-depth // group) * (group // 2 + 2)


def round_rows(launch: Launcher, x: Tensor, group: int) -> Tensor:
    """Of `[rows, depth]` or `[rows, heads, depth]`."""
    depth, heads = x.shape[-1], x.shape[1] if x.ndim == 3 else 1
    out = torch.empty(*x.shape[:-1], row_words(depth, group), dtype=torch.int32)
    launch(
        _round,
        out,
        out.stride(1),
        x,
        x.stride(1),
        depth,
        group,
        rows=len(x),
        rows_per_task=4,
        columns=heads,
    )
    return out
