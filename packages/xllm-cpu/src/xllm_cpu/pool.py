"""A work-stealing thread pool, which runs a tape of kernel launches in one native call.

A tape is an int64 array with a row for each launch: a header, then the kernel's arguments. A launch
is a grid of tasks. Each thread starts on its own stretch of the grid, which keeps its reads
sequential, and then steals what others have left. Threads wait for tasks to be done, never for each
other, so one that the system has descheduled delays no more than the task that it holds.

Finished stretches are counted up a combining tree, so few threads write to any one cache line.
Whoever finishes a launch announces the next, or just runs it if it has a single task.

Tasks are claimed by tickets, which count on from launch to launch. So nothing is reset between
tapes, and a thread that comes late finds every ticket gone and never touches the tape.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import NDArray

from xllm_cpu.jit.atomics import (
    SPINS_BEFORE_YIELDING,
    compare_and_swap,
    fetch_add,
    invoke,
    read,
    spin,
    write,
)
from xllm_cpu.jit.compiler import ceil_div, function, native
from xllm_cpu.memory import LINE_WORDS, cache_lines

# The words of a launch. Negative `ROWS` are that many for each live row of the run.
ROWS, ROWS_PER_TASK, COLUMNS, KERNEL, ARGUMENTS = range(5)
LAUNCH_WORDS = 64
_WORD_BYTES = 8
_LAUNCH_BYTES = LAUNCH_WORDS * _WORD_BYTES

# The threads share a control block. Its first cache line announces the launch in progress.
_LAUNCH = 0  # its address, or 0 between tapes
_FIRST_TICKET = 1
_END_TICKET = 2  # written last
_TAPE_END = 3
_LIVE_ROWS = 4
_THREADS = 5
_STOPPED_AT = 6  # the first launch that has not run
_STOPPING = 7  # set once, when the workers are to end
# Then comes a line for each stretch, and one for each node of the tree.
_NEXT_TICKET = 0
_TASKS_DONE = 1

FAN_IN = 6
"""The children of a node in the tree."""
SPINS_BEFORE_STEALING = 32
"""How long a thread that has no stretch leaves a launch to those that have one."""
_SPINS_BEFORE_SLEEPING = 10_000  # a few milliseconds without a tape
_TURN_SECONDS = 0.005
"""How long a tape may go on once another is waiting."""


@function
def _rows(control: int, launch: int) -> int:
    rows: int = read(launch, ROWS)
    live_rows: int = read(control, _LIVE_ROWS)
    return rows if rows >= 0 else -rows * live_rows


@function
def _run_task(control: int, launch: int, task: int, thread: int) -> None:
    rows = _rows(control, launch)
    rows_per_task = read(launch, ROWS_PER_TASK)
    row_blocks = ceil_div(rows, rows_per_task)
    column = task // row_blocks
    start = task % row_blocks * rows_per_task
    stop = min(start + rows_per_task, rows)

    arguments = launch + ARGUMENTS * _WORD_BYTES
    invoke(read(launch, KERNEL), (start, stop, column, thread), arguments)


@function
def _advance(control: int, launch: int, thread: int) -> None:
    """Go along the tape from `launch`, until one is to be shared out or the tape ends."""
    while launch < read(control, _TAPE_END):
        row_blocks = ceil_div(_rows(control, launch), read(launch, ROWS_PER_TASK))
        tasks = row_blocks * read(launch, COLUMNS)
        if tasks > 1 and read(control, _THREADS) > 1:
            first_ticket = read(control, _END_TICKET)
            write(control, _LAUNCH, launch)
            write(control, _FIRST_TICKET, first_ticket)
            write(control, _END_TICKET, first_ticket + tasks)
            return

        for task in range(tasks):
            _run_task(control, launch, task, thread)
        launch += _LAUNCH_BYTES
    write(control, _STOPPED_AT, launch)
    write(control, _LAUNCH, 0)


@function
def _completes(control: int, counter: int, amount: int, total: int) -> bool:
    """Count, and say whether that makes the total. The counter is then 0 again."""
    if amount == total:
        return True
    if fetch_add(control, counter, amount) + amount < total:
        return False
    write(control, counter, 0)
    return True


@function
def _completes_launch(control: int, stretch: int, stretches: int) -> bool:
    """Count a finished stretch up the tree, and say whether it was the last."""
    first_line = 1 + read(control, _THREADS)
    node = stretch
    nodes = stretches
    while nodes > 1:
        node //= FAN_IN
        children = min(FAN_IN, nodes - node * FAN_IN)
        if not _completes(control, (first_line + node) * LINE_WORDS, 1, children):
            return False
        nodes = ceil_div(nodes, FAN_IN)
        first_line += nodes
    return True


@function
def _run_stretch(control: int, stretch: int, first: int, end: int, thread: int) -> bool:
    """Run the tasks that are left of tickets `first:end`, and say whether all are done by that."""
    line = (1 + stretch) * LINE_WORDS
    finished = 0
    while True:
        counter = read(control, line + _NEXT_TICKET)
        ticket = max(counter, first)
        if ticket >= end:
            return finished > 0 and _completes(control, line + _TASKS_DONE, finished, end - first)

        if compare_and_swap(control, line + _NEXT_TICKET, counter, ticket + 1):
            task = ticket - read(control, _FIRST_TICKET)
            _run_task(control, read(control, _LAUNCH), task, thread)
            finished += 1


@function
def _run_launch(control: int, end_ticket: int, thread: int) -> None:
    """Run tasks of the launch with this last ticket, while any are left."""
    first_ticket = read(control, _FIRST_TICKET)
    tasks = end_ticket - first_ticket  # none, if the next launch has been announced since
    stretches = min(read(control, _THREADS), tasks)

    spins = 0 if thread >= stretches else SPINS_BEFORE_STEALING
    while spins < SPINS_BEFORE_STEALING and read(control, _END_TICKET) == end_ticket:
        spins = spin(spins)

    for turn in range(stretches):
        if read(control, _END_TICKET) != end_ticket:
            return
        stretch = (thread + turn) % stretches
        first = first_ticket + tasks * stretch // stretches
        end = first_ticket + tasks * (stretch + 1) // stretches

        is_done = _run_stretch(control, stretch, first, end, thread)
        if is_done and _completes_launch(control, stretch, stretches):
            _advance(control, read(control, _LAUNCH) + _LAUNCH_BYTES, thread)
            return


def _serve(control: int, thread: int) -> None:
    """Thread 0 starts a tape and returns at its end. The others stay while tapes keep coming."""
    seen = 0
    if thread == 0:
        seen = read(control, _END_TICKET)
        _advance(control, read(control, _LAUNCH), thread)

    spins = 0
    while spins < _SPINS_BEFORE_SLEEPING:
        end_ticket = read(control, _END_TICKET)
        if end_ticket != seen:
            _run_launch(control, end_ticket, thread)
            seen = end_ticket
            spins = 0
        elif read(control, _LAUNCH):
            spins = min(spin(spins), SPINS_BEFORE_YIELDING)
        elif thread == 0 or read(control, _STOPPING):
            return
        else:
            spins = spin(spins)


def _native_serve() -> Callable[[int, int], None]:
    """`_serve` compiled, and called through ctypes, which releases the GIL meanwhile."""
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    return prototype(native(_serve, numba.int64, numba.int64))


class _Worker(threading.Thread):
    """A thread of the pool. It spins while tapes keep coming, and sleeps otherwise."""

    def __init__(self, control: NDArray[np.int64], number: int) -> None:
        super().__init__(name=f"xllm-cpu-{number}", daemon=True)
        self._control = control
        self._number = number
        self._serve = _native_serve()
        self._awake = threading.Event()
        self.start()

    def run(self) -> None:
        while self._awake.wait():
            self._awake.clear()
            if self._control[_STOPPING]:
                return
            self._serve(self._control.ctypes.data, self._number)

    def wake(self) -> None:
        if not self._awake.is_set():
            self._awake.set()

    def stop(self) -> None:
        if not self.is_alive():  # as in a forked child, where the event's lock may be held forever
            return
        self._control[_STOPPING] = 1
        self._awake.set()
        if self is not threading.current_thread():
            self.join()


class Pool:
    """The threads. The caller of `run` is thread 0. Several callers take turns between launches."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._serve = _native_serve()
        self._start_workers()

    def _start_workers(self) -> None:
        self._process = os.getpid()
        self._next_in_line = threading.Lock()
        self._turn = threading.Lock()
        lines = 1 + 2 * self._threads  # the tree has fewer nodes than there are stretches
        self._control = cache_lines(lines)
        self._control_address = self._control.ctypes.data
        self._control[_THREADS] = self._threads

        self._workers = [_Worker(self._control, number) for number in range(1, self._threads)]
        for worker in self._workers:
            weakref.finalize(self, worker.stop)

    def run(self, tape: NDArray[np.int64], live_rows: int = 0) -> None:
        if self._process != os.getpid():
            self._start_workers()  # a forked child has none, and they may have held tasks

        launch = tape.ctypes.data
        end = launch + tape.nbytes
        while launch < end:
            self._wait_for_turn()
            try:
                launch = self._run_launches(launch, end, live_rows)
            finally:
                self._turn.release()

    def _wait_for_turn(self) -> None:
        with self._next_in_line:  # so that whoever is cut short cannot take the next turn too
            while not self._turn.acquire(timeout=_TURN_SECONDS):
                self._control[_TAPE_END] = 0  # which ends the running tape after its launch

    def _run_launches(self, first: int, end: int, live_rows: int) -> int:
        """Returns the address of the first launch that has not run."""
        self._control[_TAPE_END] = end
        self._control[_LIVE_ROWS] = live_rows
        self._control[_LAUNCH] = first

        for worker in self._workers:
            worker.wake()
        self._serve(self._control_address, 0)
        return int(self._control[_STOPPED_AT])


_shared: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()


def shared_pool(threads: int) -> Pool:
    """The one pool of all engines in this process that have so many threads."""
    return _shared.get(threads) or _shared.setdefault(threads, Pool(threads))
