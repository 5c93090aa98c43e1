"""Tensors of `[rows, width]` or `[rows, heads, width]` as one kind of kernel argument."""

from typing import NamedTuple

from torch import Tensor

from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at


class Heads(NamedTuple):
    """A tensor with the stride between its heads. One of two dimensions has a single head."""

    data: Pointer
    head_stride: int


def by_heads(x: Tensor) -> Heads:
    return Heads(x, x.stride(1))


def head_count(x: Tensor) -> int:
    return x.shape[1] if x.ndim == 3 else 1


@function
def head_at(x: Heads, row: int, head: int) -> Pointer:
    return at(x.data, row) + head * x.head_stride
