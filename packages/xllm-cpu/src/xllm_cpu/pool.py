"""The threads, which run a tape of kernel launches in one native call.

A tape is an int64 array with a row per launch: the header below, then the kernel's arguments.
Negative `ROWS` are that many for each live row of the run. A launch is a grid of tasks.
Each thread starts on its own stretch of the grid, which keeps its reads
sequential, and then takes what others have left. Threads wait for tasks to be done, never for each
other, so one that the system has put aside delays no more than the task that it holds.
"""

import threading
import weakref

import numba
import numpy as np
from numpy.typing import NDArray

from xllm_cpu.jit.atomics import fetch_add, give_way, invoke, pause, read, write
from xllm_cpu.jit.compiler import function, native

KERNEL, ROWS, ROWS_PER_TASK, COLUMNS, ARGUMENTS = range(5)
LAUNCH_WORDS = 64

_JOB, _INSIDE, _THREADS, _TAPE, _LAUNCHES, _LIVE, _COUNTERS = range(7)
_PAUSES = 64  # before a waiting thread starts to give way
_IDLE_SPINS = 10_000  # a few milliseconds without a tape, after which a worker sleeps


@function
def _relax(spins: int) -> int:
    if spins < _PAUSES:
        pause()
    else:
        give_way()
    return spins + 1


@function
def _work(control: int, thread: int) -> None:
    threads, launches, counters = (
        read(control, _THREADS),
        read(control, _LAUNCHES),
        read(control, _COUNTERS),
    )
    for index in range(launches):
        launch = read(control, _TAPE) + 8 * LAUNCH_WORDS * index
        rows, height = read(launch, ROWS), read(launch, ROWS_PER_TASK)
        rows = -rows * read(control, _LIVE) if rows < 0 else rows
        blocks = (rows + height - 1) // height
        tasks, done = blocks * read(launch, COLUMNS), threads * launches + index
        for turn in range(threads):
            if read(counters, done) == tasks:
                break
            owner, finished = (thread + turn) % threads, 0
            first, end, cursor = (
                tasks * owner // threads,
                tasks * (owner + 1) // threads,
                owner * launches + index,
            )
            while first + read(counters, cursor) < end:
                task = first + fetch_add(counters, cursor, 1)
                if task >= end:
                    break
                column, block = divmod(task, blocks)
                start = block * height
                invoke(
                    read(launch, KERNEL),
                    launch + 8 * ARGUMENTS,
                    start,
                    min(start + height, rows),
                    column,
                    thread,
                )
                finished += 1
            if finished:
                fetch_add(counters, done, finished)
        spins = 0
        while read(counters, done) < tasks:
            spins = _relax(spins)


def _lead(control: int, job: int) -> None:
    write(control, _JOB, job)
    _work(control, 0)
    write(control, _JOB, 0)
    spins = 0
    while read(control, _INSIDE):
        spins = _relax(spins)


def _follow(control: int, thread: int) -> None:
    seen = spins = 0
    while spins < _IDLE_SPINS:
        job = read(control, _JOB)
        if job == 0 or job == seen:
            spins = _relax(spins)
            continue
        fetch_add(control, _INSIDE, 1)
        if read(control, _JOB) == job:  # else the leader has left, and the tape may be gone
            _work(control, thread)
        fetch_add(control, _INSIDE, -1)
        seen, spins = job, 0


class _Worker(threading.Thread):
    def __init__(self, control: NDArray[np.int64], number: int) -> None:
        super().__init__(name=f"xllm-cpu-{number}", daemon=True)
        self.control, self.number, self.wake, self.stopping = (
            control,
            number,
            threading.Event(),
            False,
        )
        self.follow = native(_follow, numba.int64, numba.int64).ctypes
        self.start()

    def run(self) -> None:
        while self.wake.wait():
            self.wake.clear()
            if self.stopping:
                return
            self.follow(self.control.ctypes.data, self.number)

    def stop(self) -> None:
        self.stopping = True
        self.wake.set()
        if self is not threading.current_thread():
            self.join()


class Pool:
    """Its caller is thread 0, and only one may call at a time. ctypes releases the GIL meanwhile."""

    def __init__(self, threads: int) -> None:
        self.threads, self._jobs = threads, 0
        self._control = np.zeros(_COUNTERS + 1, np.int64)
        self._control[_THREADS] = threads
        self._counters = np.zeros(0, np.int64)
        self._lead = native(_lead, numba.int64, numba.int64).ctypes
        self._workers = [_Worker(self._control, number) for number in range(1, threads)]
        for worker in self._workers:
            weakref.finalize(self, worker.stop)

    def run(self, tape: NDArray[np.int64], live_rows: int = 0) -> None:
        words = (self.threads + 1) * len(tape)
        if words > len(self._counters):
            self._counters = np.empty(words, np.int64)
        self._counters[:words] = 0
        self._control[_TAPE:] = tape.ctypes.data, len(tape), live_rows, self._counters.ctypes.data
        for worker in self._workers:
            if not worker.wake.is_set():
                worker.wake.set()
        self._jobs += 1
        self._lead(self._control.ctypes.data, self._jobs)
