"""Memory straight from the system: aligned, zeroed, in huge pages, and resident once written.

It goes back to the system with the last tensor that views it.
"""

import contextlib
import ctypes
import math
import mmap
import weakref
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import ceil_div

LINE_WORDS = 16
"""The int64 words in a cache line of Apple's cores, or in the pair of lines that x86 fetches."""

_CHUNK_BYTES = 1 << 30
_ALIGNMENT = 64
_THREAD_GAP_BYTES = 64 << 10


def reserve(size: int, huge_pages: bool = True) -> Tensor:
    """A tensor of `size` bytes."""
    return torch.frombuffer(_map(size, huge_pages), dtype=torch.uint8)


def map_for_reading(reserved: Tensor) -> None:
    """Have the system map its page of zeros wherever nothing is written. That takes no memory.

    A prefetch from a page that is not mapped walks the page tables anew each time.
    """
    reserved.view(torch.uint8)[:: mmap.PAGESIZE].sum()


def per_thread(threads: int, count: int, dtype: torch.dtype) -> Tensor:
    """Scratch memory with a row for each thread.

    The rows lie well apart: a core that prefetches past the end of its own would otherwise keep
    taking cache lines from its neighbour.
    """
    gaps = ceil_div(count * dtype.itemsize, _THREAD_GAP_BYTES) + 1
    memory = reserve(threads * gaps * _THREAD_GAP_BYTES)
    return memory.view(dtype).view(threads, -1)[:, :count]


def cache_lines(count: int) -> NDArray[np.int64]:
    """Zeroed words for threads to share, starting at the edge of a line."""
    words = np.zeros((count + 1) * LINE_WORDS, np.int64)
    first = -(words.ctypes.data // words.itemsize) % LINE_WORDS
    return words[first : first + count * LINE_WORDS]


def _map(size: int, huge_pages: bool) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the system may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@lru_cache(1024)
def floats_at(address: int, count: int) -> Tensor:
    """A view that, like a tape, holds an address and keeps nothing alive."""
    floats = (ctypes.c_float * count).from_address(address)
    return torch.frombuffer(floats, dtype=torch.float32)


class WeightStore:
    """An allocator that puts weights end to end.

    Small weights then share huge pages, and a prefetch runs on from one weight into the next.
    The store itself keeps no memory alive: a chunk goes with the last weight in it.
    """

    def __init__(self) -> None:
        self._chunk: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = count * dtype.itemsize
        chunk = self._chunk() if self._chunk else None
        if chunk is None or self._used + size > len(chunk):
            chunk = _map(max(size, _CHUNK_BYTES), huge_pages=True)
            self._chunk = weakref.ref(chunk)
            self._used = 0

        taken = torch.frombuffer(chunk, dtype=dtype, count=count, offset=self._used)
        self._used += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        return taken.view(shape)
