"""Triton kernels, one op in each file. Arithmetic between loads and stores is in float32."""

from collections.abc import Callable
from typing import Any

import triton


def kernel(function: Callable[..., Any]) -> Any:
    return triton.jit(function)
