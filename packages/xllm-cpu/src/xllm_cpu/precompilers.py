"""Processes that compile kernels on spare cores during the first start.

Each runs `rehearsal`. They share nothing with the engine but the disk cache and its claims, so
the engine compiles by itself whatever they have not come to.
"""

import contextlib
import subprocess
import threading

from xllm.backend import host_memory, start_module
from xllm_cpu.jit.compiler import note_start

_MOST_PROCESSES = 3
"""More would not help, since attention alone takes one of them as long as the rest takes two."""
_FREE_BYTES_PER_PROCESS = 2 << 30
"""Several times what one takes, so that they do not crowd out the model."""


class Precompiler(threading.Thread):
    """One process, and the thread that reaps it."""

    def __init__(self, dtype: str, number: int) -> None:
        super().__init__(name="xllm-cpu-precompiler", daemon=True)
        self.process = start_module(
            "xllm_cpu.rehearsal",
            dtype,
            str(number),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.start()

    def run(self) -> None:
        with self.process:  # which then closes the pipe
            self.process.wait()

    def resume(self) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it has ended meanwhile
            self.process.stdin.write(b"\n")

    def stop(self) -> None:
        self.process.kill()
        self.join()


def start_precompilers(dtype: str, spare_cores: int) -> list[Precompiler]:
    """Only a disk cache's first engine gets any, and none does if that cannot be written."""
    if not spare_cores or not note_start():
        return []

    affordable = (host_memory().free or 0) // _FREE_BYTES_PER_PROCESS
    started = []
    with contextlib.suppress(OSError):  # the system may allow no more processes
        for number in range(min(spare_cores, affordable, _MOST_PROCESSES)):
            started.append(Precompiler(dtype, number))
    return started


def resume_precompilers() -> None:
    """Tell them that the weights have loaded. They pause for that: packing takes all cores."""
    for precompiler in running_precompilers():
        precompiler.resume()


def stop_precompilers() -> None:
    for precompiler in running_precompilers():
        precompiler.stop()


def running_precompilers() -> list[Precompiler]:
    return [thread for thread in threading.enumerate() if isinstance(thread, Precompiler)]
