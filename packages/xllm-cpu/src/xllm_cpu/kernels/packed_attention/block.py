"""One head's keys or values in a block of tokens, rounded into squares.

All of a block's tokens are at hand, so each channel gets a scale from its largest value there.
Blocks are counted from a sequence's start, so the integers depend on no other sequence.
"""

from typing import NamedTuple

import numpy as np

from xllm_cpu.jit.compiler import function, inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, magnitude, maximum, splat, store
from xllm_cpu.kernels.attention.cache import LEAST_SCALE
from xllm_cpu.kernels.attention.squares import largest_integer, store_depth, transpose
from xllm_cpu.machine import WIDTH

BLOCK = 256


class Rounded(NamedTuple):
    """A block's keys or values."""

    strips: Pointer
    """A row for every `WIDTH` tokens, with a square for every `WIDTH` channels."""
    scales: Pointer
    """Of each channel."""


@inlined
def _channel_scales(x: Pointer, tokens: int, channels: int, largest: int) -> Vector:
    """The least under which these channels' integers fit. One is NaN if any of its values is."""
    if not largest:
        return splat(1.0)

    peaks = splat(0.0)
    poison = splat(0.0)
    for token in range(tokens):
        value = load_part(at(x, token), channels)
        peaks = maximum(magnitude(value), peaks)
        poison = poison + value * 0.0
    return fma(peaks, 1.0 / largest, poison) + LEAST_SCALE


@function
def round_block(
    block: Rounded, x: Pointer, tokens: int, head_size: int, are_keys: np.bool_
) -> None:
    """The squares of values have channels as their columns, and those of keys tokens."""
    for channel in range(0, head_size, WIDTH):
        source = x + channel
        channels = head_size - channel
        scales = _channel_scales(source, tokens, channels, largest_integer(block.strips))
        store(block.scales + channel, scales)

        inverses = 1.0 / scales
        for first in range(0, tokens, WIDTH):
            square = at(block.strips, first // WIDTH) + channel * WIDTH
            for token in range(min(WIDTH, tokens - first)):
                value = load_part(at(source, first + token), channels)
                store_depth(square, token, value * inverses)
            if are_keys:
                transpose(square, square)
