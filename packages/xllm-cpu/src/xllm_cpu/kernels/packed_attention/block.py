"""One head's keys or values in a block of tokens, rounded into the left-hand side of a product.

All of a block's tokens are at hand, so each channel gets a scale from its largest value there.
Blocks are counted from a sequence's start, so the integers depend on no other sequence.
"""

from typing import NamedTuple

from xllm_cpu.jit.compiler import function, inlined
from xllm_cpu.jit.language import Pointer, Vector
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import (
    fma,
    load_part,
    magnitude,
    maximum,
    splat,
    store,
    store_narrow,
    transpose,
)
from xllm_cpu.kernels.attention.cache import LEAST_SCALE
from xllm_cpu.kernels.attention.squares import largest_integer
from xllm_cpu.machine import WIDTH

BLOCK = 256


class Rounded(NamedTuple):
    """A block's keys or values."""

    operands: Pointer
    """As `multiply_panel` takes them. The depth of keys is channels, and that of values tokens."""
    scales: Pointer
    """Of each channel."""


@function
def transpose_square(square: Pointer) -> None:
    """A function of its own, since its code is long."""
    transpose(square, square)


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
def round_keys(keys: Rounded, k: Pointer, tokens: int, head_size: int) -> None:
    for channel in range(0, head_size, WIDTH):
        channels = head_size - channel
        scales = _channel_scales(k + channel, tokens, channels, largest_integer(keys.operands))
        store(keys.scales + channel, scales)

        inverses = 1.0 / scales
        target = at(keys.operands, channel // WIDTH)
        for token in range(tokens):
            key = load_part(at(k, token) + channel, channels)
            store_narrow(target + token * WIDTH, key * inverses)


@function
def round_values(values: Rounded, v: Pointer, tokens: int, head_size: int) -> None:
    for channel in range(0, head_size, WIDTH):
        channels = head_size - channel
        scales = _channel_scales(v + channel, tokens, channels, largest_integer(values.operands))
        store(values.scales + channel, scales)

        inverses = 1.0 / scales
        for first in range(0, tokens, WIDTH):
            square = at(values.operands, first // WIDTH) + channel * WIDTH
            for token in range(min(WIDTH, tokens - first)):
                value = load_part(at(v, first + token) + channel, channels)
                store_narrow(square + token * WIDTH, value * inverses)
            transpose_square(square)
