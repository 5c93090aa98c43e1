"""Memory straight from the system: aligned, zeroed, in huge pages, and resident only once written."""

import contextlib
import ctypes
import math
import mmap
from functools import lru_cache

import torch
from torch import Tensor

_CHUNK = 1 << 30
_ALIGNMENT = 64


def reserve(size: int, huge: bool = True) -> Tensor:
    """`size` bytes."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


@lru_cache(1024)
def floats_at(address: int, count: int) -> Tensor:
    """A view that, like a tape, holds an address and keeps nothing alive."""
    return torch.frombuffer((ctypes.c_float * count).from_address(address), dtype=torch.float32)


class WeightStore:
    """Puts weights end to end, so that small ones share huge pages and a prefetch runs on into the next."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = reserve(max(size, _CHUNK))
        taken, self._rest = self._rest[:size], self._rest[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        return taken.view(dtype).view(shape)
