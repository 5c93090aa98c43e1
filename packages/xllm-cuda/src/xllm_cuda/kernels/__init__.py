"""Triton kernels, one op in each file. Arithmetic between loads and stores is in float32."""

from collections.abc import Callable
from typing import Any

import triton


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit`, with a type."""
    return triton.jit(function)


def warps_for(block: int) -> int:
    """The warps for a program that works on one block: 8 elements to a thread, up to 16 warps."""
    return min(max(block // 256, 1), 16)
