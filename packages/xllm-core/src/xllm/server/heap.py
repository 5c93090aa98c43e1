"""Gives freed memory back to the system.

glibc keeps what a thread frees in that thread's arena, so large requests that ran on different
threads would add up although each has ended.
"""

import asyncio
import ctypes
import platform

import psutil

_TRIM_AFTER_BYTES = 64 * 2**20


class HeapTrimmer:
    """Trims the heap when the process has grown by a good deal since the last time."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._trimmed_bytes = self._resident_bytes()
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    async def trim_if_grown(self) -> None:
        resident_bytes = self._resident_bytes()
        if self._libc and resident_bytes > self._trimmed_bytes + _TRIM_AFTER_BYTES:
            await asyncio.to_thread(self._libc.malloc_trim, 0)
            self._trimmed_bytes = self._resident_bytes()
        else:
            self._trimmed_bytes = min(self._trimmed_bytes, resident_bytes)

    def _resident_bytes(self) -> int:
        return self._process.memory_info().rss
