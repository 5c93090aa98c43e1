"""The heap of a long-lived process. It needs no torch."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_M_ARENA_MAX = -8  # from malloc.h
_ARENAS = 2


@contextmanager
def loading() -> Iterator[None]:
    """What loads now stays, so the collector should not walk it, now or while streams wait."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def limit_arenas() -> None:
    """Have threads share their freed memory. Call it before they start.

    glibc would make up to eight arenas for each core, and `trim` cannot shorten their ends.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, _ARENAS)


def trim() -> None:
    """Give freed memory back to the system, without the GIL.

    glibc keeps what a thread frees in that thread's arena, so large requests that ran on different
    threads would add up although each has ended.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
