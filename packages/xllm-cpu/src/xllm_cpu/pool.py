"""A work-stealing thread pool, which runs a tape of kernel launches in one native call.

A tape is an int64 array with a row for each launch: a header, then the kernel's arguments. A launch
is a grid of tasks. Each thread starts on its own stretch of the grid, which keeps its reads
sequential, and then steals what others have left. Threads wait for tasks to be done, never for each
other, so one that the system has descheduled delays no more than the task that it holds.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import NDArray

from xllm_cpu.jit.atomics import fetch_add, invoke, pause, read, write, yield_core
from xllm_cpu.jit.compiler import ceil_div, function, native

# The words of a launch. Negative `ROWS` are that many for each live row of the run.
ROWS, ROWS_PER_TASK, COLUMNS, KERNEL, ARGUMENTS = range(5)
LAUNCH_WORDS = 64
_WORD_BYTES = 8

# The words of the control block, which the threads share.
_JOB = 0  # the number of the run in progress, or 0
_BUSY_WORKERS = 1  # how many may be reading the tape
_THREADS = 2
_TAPE = 3
_LAUNCHES = 4
_LIVE_ROWS = 5
_COUNTERS = 6  # for each launch: the tasks claimed in each thread's stretch, and the tasks done
_CONTROL_WORDS = 7

_SPINS_BEFORE_YIELDING = 64
_SPINS_BEFORE_SLEEPING = 10_000  # a few milliseconds without a tape


@function
def _spin(spins: int) -> int:
    """One turn of a waiting loop."""
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_core()
    return spins + 1


@function
def _run_task(launch: int, rows: int, task: int, thread: int) -> None:
    rows_per_task = read(launch, ROWS_PER_TASK)
    column, row_block = divmod(task, ceil_div(rows, rows_per_task))
    start = row_block * rows_per_task
    stop = min(start + rows_per_task, rows)

    arguments = launch + ARGUMENTS * _WORD_BYTES
    invoke(read(launch, KERNEL), (start, stop, column, thread), arguments)


@function
def _run_launch(control: int, index: int, thread: int) -> None:
    """Run tasks of one launch while any are left, and wait until all are done."""
    threads = read(control, _THREADS)
    launches = read(control, _LAUNCHES)
    counters = read(control, _COUNTERS)
    launch = read(control, _TAPE) + index * LAUNCH_WORDS * _WORD_BYTES

    rows = read(launch, ROWS)
    if rows < 0:
        rows = -rows * read(control, _LIVE_ROWS)
    tasks = ceil_div(rows, read(launch, ROWS_PER_TASK)) * read(launch, COLUMNS)
    done_counter = threads * launches + index

    for turn in range(threads):
        if read(counters, done_counter) == tasks:
            break
        owner = (thread + turn) % threads
        first = tasks * owner // threads
        end = tasks * (owner + 1) // threads
        claimed_counter = owner * launches + index

        finished = 0
        while first + read(counters, claimed_counter) < end:
            task = first + fetch_add(counters, claimed_counter, 1)
            if task >= end:
                break
            _run_task(launch, rows, task, thread)
            finished += 1
        if finished:
            fetch_add(counters, done_counter, finished)

    spins = 0
    while read(counters, done_counter) < tasks:
        spins = _spin(spins)


@function
def _run_tape(control: int, thread: int) -> None:
    for index in range(read(control, _LAUNCHES)):
        _run_launch(control, index, thread)


def _lead(control: int, job: int) -> None:
    """The caller's part: post the job, work on it, and wait until no worker reads the tape."""
    write(control, _JOB, job)
    _run_tape(control, 0)
    write(control, _JOB, 0)

    spins = 0
    while read(control, _BUSY_WORKERS):
        spins = _spin(spins)


def _follow(control: int, thread: int) -> None:
    """A worker's part: join each job that is posted, until none has come for a while."""
    last_job = 0
    spins = 0
    while spins < _SPINS_BEFORE_SLEEPING:
        job = read(control, _JOB)
        if job == 0 or job == last_job:
            spins = _spin(spins)
            continue

        fetch_add(control, _BUSY_WORKERS, 1)
        if read(control, _JOB) == job:  # else the leader has left, and the tape may be gone
            _run_tape(control, thread)
        fetch_add(control, _BUSY_WORKERS, -1)
        last_job = job
        spins = 0


def _without_gil(body: Callable[[int, int], None]) -> Callable[[int, int], None]:
    """`body` compiled, and called through ctypes, which releases the GIL meanwhile."""
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    return prototype(native(body, numba.int64, numba.int64))


class _Worker(threading.Thread):
    """A thread of the pool. It spins while tapes keep coming, and sleeps otherwise."""

    def __init__(self, control: NDArray[np.int64], number: int) -> None:
        super().__init__(name=f"xllm-cpu-{number}", daemon=True)
        self._control = control
        self._number = number
        self._follow = _without_gil(_follow)
        self._awake = threading.Event()
        self._stopping = False
        self.start()

    def run(self) -> None:
        while self._awake.wait():
            self._awake.clear()
            if self._stopping:
                return
            self._follow(self._control.ctypes.data, self._number)

    def wake(self) -> None:
        if not self._awake.is_set():
            self._awake.set()

    def stop(self) -> None:
        if not self.is_alive():  # as in a forked child, where the event's lock may be held forever
            return
        self._stopping = True
        self._awake.set()
        if self is not threading.current_thread():
            self.join()


class Pool:
    """The threads. The caller of `run` is thread 0, and only one may call at a time."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._jobs = 0
        self._lead = _without_gil(_lead)
        self._start_workers()

    def _start_workers(self) -> None:
        self._process = os.getpid()
        self._control = np.zeros(_CONTROL_WORDS, np.int64)
        self._control_address = self._control.ctypes.data
        self._control[_THREADS] = self._threads
        self._counters = np.zeros(0, np.int64)

        self._workers = [_Worker(self._control, number) for number in range(1, self._threads)]
        for worker in self._workers:
            weakref.finalize(self, worker.stop)

    def close(self) -> None:
        """End the workers. The caller would run any further tape alone."""
        for worker in self._workers:
            worker.stop()

    def run(self, tape: NDArray[np.int64], live_rows: int = 0) -> None:
        if self._process != os.getpid():
            self._start_workers()  # a forked child has none, though they may still count as busy

        counters = (self._threads + 1) * len(tape)
        if counters > len(self._counters):
            self._counters = np.empty(counters, np.int64)
            self._control[_COUNTERS] = self._counters.ctypes.data
        self._counters[:counters] = 0

        self._control[_TAPE] = tape.ctypes.data
        self._control[_LAUNCHES] = len(tape)
        self._control[_LIVE_ROWS] = live_rows

        for worker in self._workers:
            worker.wake()
        self._jobs += 1
        self._lead(self._control_address, self._jobs)
