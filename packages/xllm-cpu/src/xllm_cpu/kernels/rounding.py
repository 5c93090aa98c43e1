"""Rows of floats rounded to integers, as `jit.integer_tile` and `jit.byte_tile` take them."""

import math

import numpy as np
import torch
from torch import Tensor

from xllm_cpu.jit.byte_tile import BLOCK, BLOCK_BYTES, store_block
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.integer_tile import store_rounded
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import as_floats, at
from xllm_cpu.jit.vectors import fma, load_part, max_of, maximum, splat, sum_of
from xllm_cpu.kernels.heads import Heads, by_heads, head_at, head_count
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

# By Cauchy-Schwarz, two groups of at most this Euclidean norm have a product that fits 32 bits.
_LARGEST_NORM = 46_000.0
_LARGEST_INTEGER = 32_767.0
LEAST_SCALE = 2.0**-100

_MANTISSA_MASK = 0x007FFFFF
_EXPONENT_MASK = 0x7F800000


@function
def _least_scale(values: Pointer, count: int) -> np.float32:
    """The least scale under which a group's integers and its norm stay within their bounds."""
    squares = splat(0.0)
    largest_squares = splat(0.0)
    for i in range(0, count, WIDTH):
        value = load_part(values + i, count - i)
        squares = fma(value, value, squares)
        largest_squares = maximum(value * value, largest_squares)

    by_norm = math.sqrt(sum_of(squares)) / _LARGEST_NORM  # NaN if any value is, and stays so
    by_peak = math.sqrt(max_of(largest_squares)) / _LARGEST_INTEGER + LEAST_SCALE
    return np.float32(by_peak if by_norm < by_peak else by_norm)


@function
def _up_to_power_of_two(scale: np.float32) -> np.float32:
    bits = np.float32(scale).view(np.uint32)
    return np.uint32((bits + _MANTISSA_MASK) & _EXPONENT_MASK).view(np.float32)


@function
def round_row(
    target: Pointer, row: Pointer, width: int, group_size: int, is_weight: np.bool_
) -> None:
    """Round to 16-bit integers.

    Weights need no sums. Their scales are powers of two, so all but a group's smallest stay exact.
    """
    group_words = group_size // 2 + (1 if is_weight else 2)

    for group in range(ceil_div(width, group_size)):
        values = row + group * group_size
        count = min(group_size, width - group * group_size)
        scale = _least_scale(values, count)
        if is_weight and math.isfinite(scale):
            scale = _up_to_power_of_two(scale)

        words = target + group * group_words
        total = splat(0.0)
        for i in range(0, group_size, WIDTH):
            scaled = load_part(values + i, count - i) * (1.0 / scale)
            total = total + store_rounded(words + 1 + i // 2, scaled)
        as_floats(words)[0] = scale
        if not is_weight:
            as_floats(words)[group_words - 1] = sum_of(total) * scale


@function
def scale_of_group(rounded: Pointer, group: int, group_size: int) -> float:
    return float(as_floats(rounded)[group * (1 + group_size // 2)])


def _round_activations(task: Task, out: Heads, x: Heads, width: int, group_size: int) -> None:
    head = task.column
    for row in range(task.start, task.stop):
        target = head_at(out, row, head)
        round_row(target, head_at(x, row, head), width, group_size, np.bool_(False))


def _round_to_bytes(task: Task, out: Pointer, x: Pointer, width: int, blocks: int) -> None:
    for row in range(task.start, task.stop):
        for block in range(blocks):
            values = at(x, row) + block * BLOCK
            count = width - block * BLOCK
            first = load_part(values, count)
            second = load_part(values + WIDTH, count - WIDTH) if WIDTH < BLOCK else first
            store_block(at(out, row) + block * BLOCK_BYTES, first, second)


def row_words(width: int, group_size: int) -> int:
    """The 32-bit words of a rounded row. Each group has its integers, a scale and a sum."""
    return ceil_div(width, group_size) * (group_size // 2 + 2)


def round_rows(launch: Launcher, x: Tensor, group_size: int) -> Tensor:
    """Round activations of `[rows, width]` or `[rows, heads, width]`."""
    width = x.shape[-1]
    out = torch.empty(*x.shape[:-1], row_words(width, group_size), dtype=torch.int32)
    launch(
        _round_activations,
        by_heads(out),
        by_heads(x),
        width,
        group_size,
        rows=len(x),
        rows_per_task=4,
        columns=head_count(x),
    )
    return out


def round_to_bytes(launch: Launcher, x: Tensor, depth: int) -> Tensor:
    """Round activations of `[rows, width]`, and pad them with zeros to `depth`."""
    rows, width = x.shape
    blocks = depth // BLOCK
    out = torch.empty(rows, blocks * BLOCK_BYTES, dtype=torch.uint8)
    launch(_round_to_bytes, out, x, width, blocks, rows=rows, rows_per_task=4)
    return out
