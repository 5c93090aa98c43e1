"""Keeps the garbage collector away from what a process loads at its start. It needs no torch."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading() -> Iterator[None]:
    """What loads now stays, so the collector should not walk it, now or while streams wait."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
