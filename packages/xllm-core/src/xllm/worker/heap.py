"""The heap of a long-lived process. It needs no torch."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_TRIM_AFTER_BYTES = 64 * 2**20


@contextmanager
def loading() -> Iterator[None]:
    """What loads now stays, so the collector should not walk it, now or while streams wait."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class HeapTrimmer:
    """Gives freed memory back to the system.

    glibc keeps what a thread frees in that thread's arena, so large requests that ran on different
    threads would add up although each has ended.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._trimmed_bytes = self._resident_bytes()
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    def has_grown(self) -> bool:
        """Whether the process has grown by a good deal since the last trim."""
        resident_bytes = self._resident_bytes()
        self._trimmed_bytes = min(self._trimmed_bytes, resident_bytes)
        return resident_bytes > self._trimmed_bytes + _TRIM_AFTER_BYTES

    def trim(self) -> None:
        if self._libc:
            self._libc.malloc_trim(0)
        self._trimmed_bytes = self._resident_bytes()

    def _resident_bytes(self) -> int:
        return self._process.memory_info().rss
