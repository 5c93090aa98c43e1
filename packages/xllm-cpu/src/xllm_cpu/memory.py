"""Memory straight from the system: aligned, zeroed, in huge pages, and resident once written.

It goes back to the system with the last tensor that views it.
"""

import contextlib
import ctypes
import math
import mmap
from functools import lru_cache

import torch
from torch import Tensor

from xllm.backend import ceil_div

_CHUNK_BYTES = 1 << 30
_ALIGNMENT = 64


def reserve(size: int, huge_pages: bool = True) -> Tensor:
    """A tensor of `size` bytes."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the system may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


@lru_cache(1024)
def floats_at(address: int, count: int) -> Tensor:
    """A view that, like a tape, holds an address and keeps nothing alive."""
    floats = (ctypes.c_float * count).from_address(address)
    return torch.frombuffer(floats, dtype=torch.float32)


class WeightStore:
    """An allocator that puts weights end to end.

    Small weights then share huge pages, and a prefetch runs on from one weight into the next.
    """

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, _CHUNK_BYTES))

        taken = self._rest[:size]
        self._rest = self._rest[ceil_div(size, _ALIGNMENT) * _ALIGNMENT :]
        return taken.view(dtype).view(shape)
