"""How the CPU backend would scale to many cores, simulated from task times on one.

A few layers in SmolLM2-1.7B's shapes run with the grids that so many threads would get, and each
task is timed. The simulation then deals those tasks out as the pool does. Each claim, probe and
count costs the time in which a cache line moves between two cores, which is measured too. Python's
time between tapes is serial. Memory bandwidth, and moving activations between cores, are left out.
"""

import argparse
import ctypes
import heapq
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numba
import numpy as np
from numba.core import cgutils

from harness import print_header, print_row, timed
from xllm import LLM, SamplingParams
from xllm.backend import ceil_div
from xllm_cpu import launcher, pool
from xllm_cpu.jit.atomics import write
from xllm_cpu.jit.compiler import native
from xllm_cpu.jit.language import I32, I64, call, primitive

LAYERS = 24
LAYERS_RUN = 3
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS_RUN,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
CONTEXT = 8000
PROMPT = 1024
CHUNK = 512
DECODE_STEPS = 12
PROMPTS = 2

HOST = "Python"
TRANSFERS_IN_A_BARRIER_OF_TWO = 3  # writing the announcement, reading it, and one count
READERS_PER_TRANSFER = 4  # an assumption: how many cores can fetch one line at once
PAUSE_SECONDS = 25e-9


class Launch(NamedTuple):
    """The measured seconds of each task, and how often a whole model would run this launch."""

    name: str
    tasks: np.ndarray
    repeats: float


@primitive(numba.int64)
def nanoseconds(builder):
    """Of this thread's CPU time, so that other programs do not count."""
    timespec = cgutils.alloca_once(builder, I64, size=2)
    call(builder, "clock_gettime", I32, I32(time.CLOCK_THREAD_CPUTIME_ID), timespec)
    whole, fraction = (builder.load(builder.gep(timespec, [I64(i)])) for i in range(2))
    return builder.add(builder.mul(whole, I64(10**9)), fraction)


def time_tasks(control, launch, tasks, times):
    for task in range(tasks):
        before = nanoseconds()
        started = nanoseconds()
        pool._run_task(control, launch, task, 0)
        reading_the_clock = started - before
        write(times, task, max(nanoseconds() - started - reading_the_clock, 0))


class TimingPool(pool.Pool):
    """Runs every task on the caller's thread, and keeps its time."""

    def __init__(self) -> None:
        super().__init__(threads=1)
        self.launches: list[Launch] = []
        self.skips_whole_chunks = False
        self._names: dict[int, str] = {}
        self._compile = launcher._compile
        self._idle_since = time.thread_time()
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
        self._time_tasks = prototype(native(time_tasks, *[numba.int64] * 4))

    def compile_and_name(self, kernel, kinds):
        address = self._compile(kernel, kinds)
        self._names[address] = kernel.__name__.strip("_")
        return address

    def run(self, tape, live_rows=0):
        if self.skips_whole_chunks and live_rows == CHUNK:
            return
        self.launches.append(Launch(HOST, np.array([time.thread_time() - self._idle_since]), 1))
        self._control[pool._LIVE_ROWS] = live_rows
        uses = Counter(tape[:, pool.KERNEL])

        for launch in tape:
            rows = max(launch[pool.ROWS], -launch[pool.ROWS] * live_rows)
            tasks = int(ceil_div(rows, launch[pool.ROWS_PER_TASK]) * launch[pool.COLUMNS])
            times = np.zeros(tasks, np.int64)
            self._time_tasks(self._control_address, launch.ctypes.data, tasks, times.ctypes.data)

            kernel = launch[pool.KERNEL]
            repeats = LAYERS / LAYERS_RUN if uses[kernel] >= LAYERS_RUN else 1
            self.launches.append(Launch(self._names[kernel], times / 1e9, repeats))
        self._idle_since = time.thread_time()


def fastest(runs: list[list[Launch]]) -> list[Launch]:
    """Each task's least time in several runs of the same launches."""
    return [
        same[0]._replace(tasks=np.min([launch.tasks for launch in same], axis=0))
        for same in zip(*runs, strict=True)
    ]


def record(threads: int) -> dict[str, list[Launch]]:
    timer = TimingPool()

    def generate(prompt_length: int, tokens: int) -> list[Launch]:
        timer.launches = []
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0.7, top_k=40)
        llm.generate([1] * prompt_length, params, use_tqdm=False)
        return timer.launches

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(pool, "shared_pool", lambda threads: timer),
        patch.object(launcher, "_compile", timer.compile_and_name),
    ):
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = LLM(
            folder,
            device="cpu",
            load_format="dummy",
            plugin_options={"cpu": {"threads": threads}},
            max_cache_size=2**28,
            max_tokens_per_batch=CHUNK,
            num_speculative_tokens=0,
            enable_prefix_cache=False,
        )
        timer.skips_whole_chunks = True  # their keys stay zero, which takes no less time to read
        decode = fastest(list(last_steps(generate(CONTEXT, DECODE_STEPS + 2))))
        timer.skips_whole_chunks = False
        prompt = fastest([generate(PROMPT, 1) for _ in range(PROMPTS)])
        llm.close()
    return {f"A decode step at {CONTEXT:,} tokens": decode, f"A prompt of {PROMPT:,}": prompt}


def last_steps(launches: list[Launch]) -> Iterator[list[Launch]]:
    """Each ends with the same kernel, the sampler's."""
    ends = [i + 1 for i, launch in enumerate(launches) if launch.name == launches[-1].name]
    ends = ends[-DECODE_STEPS - 1 :]
    return (launches[start:end] for start, end in pairwise(ends))


def busy_wait(task, duration):
    started = nanoseconds()
    while nanoseconds() - started < duration:
        pass


def transfer_seconds() -> float:
    """From a tape of short launches, each with one task for each of two threads."""
    launches = 2000
    launch = launcher.Launcher(threads=2)
    with launch.record() as recording:
        launch(busy_wait, 2000, rows=2)  # long enough that neither steals the other's
    tape = np.array(recording * launches, np.int64)

    alone = pool.Pool(threads=1)
    one_task = min(timed(lambda: alone.run(tape)) for _ in range(20)) / 2
    together = min(timed(lambda: launch.pool.run(tape)) for _ in range(50))
    launch.close()
    return (together - one_task) / launches / TRANSFERS_IN_A_BARRIER_OF_TWO


class SimulatedLaunch:
    """One launch on many threads, with the stretches, the stealing and the tree of `pool.py`."""

    def __init__(self, tasks: np.ndarray, threads: int, transfer: float) -> None:
        self._tasks = tasks
        self._threads = threads
        self._transfer = transfer
        self._stretches = min(threads, len(tasks))
        edges = [len(tasks) * i // self._stretches for i in range(self._stretches + 1)]
        self._next = edges[:-1]
        self._ends = edges[1:]
        self._undone = list(np.diff(edges))
        self._holder: dict[object, int] = {}
        self._free_at: dict[object, float] = defaultdict(float)
        self._arrived: Counter[object] = Counter()
        self._now = 0.0
        self._finished_at: float | None = None

    def seconds(self) -> float:
        """From the end of the launch before."""
        threads = [self._thread(number) for number in range(self._threads)]
        events = [(next(thread), number) for number, thread in enumerate(threads)]
        heapq.heapify(events)
        while self._finished_at is None:
            self._now, number = heapq.heappop(events)
            if (resumes_at := next(threads[number], None)) is not None:
                heapq.heappush(events, (resumes_at, number))
        return self._finished_at

    def _thread(self, thread: int) -> Iterator[float]:
        """Yields each time at which the thread next touches something shared."""
        patience = 0 if thread < self._stretches else pool.SPINS_BEFORE_STEALING * PAUSE_SECONDS
        yield self._transfer * (2 + thread / READERS_PER_TRANSFER) + patience

        for turn in range(self._stretches):
            stretch = (thread + turn) % self._stretches
            yield self._now + self._transfer  # the probe
            finished = 0
            while self._next[stretch] < self._ends[stretch]:
                task = self._next[stretch]
                self._next[stretch] += 1
                finished += 1
                yield self._write(stretch, thread) + self._tasks[task]

            self._undone[stretch] -= finished
            if finished and not self._undone[stretch]:
                yield from self._count(stretch, thread)

    def _count(self, node: int, thread: int) -> Iterator[float]:
        nodes = self._stretches
        while nodes > 1:
            node //= pool.FAN_IN
            line = (nodes, node)
            yield self._write(line, thread)
            self._arrived[line] += 1
            if self._arrived[line] < min(pool.FAN_IN, nodes - node * pool.FAN_IN):
                return
            nodes = ceil_div(nodes, pool.FAN_IN)
        self._finished_at = self._now

    def _write(self, line: object, thread: int) -> float:
        """When it is done. Writers of one line take turns."""
        if self._holder.get(line) == thread:
            return self._now
        self._holder[line] = thread
        self._free_at[line] = max(self._free_at[line], self._now) + self._transfer
        return self._free_at[line]


def report(title: str, launches: list[Launch], threads: int, transfer: float) -> None:
    work: Counter[str] = Counter()
    wall: Counter[str] = Counter()
    for name, tasks, repeats in launches:
        is_shared = len(tasks) > 1
        seconds = SimulatedLaunch(tasks, threads, transfer).seconds() if is_shared else tasks.sum()
        label = name if name == HOST else f"{name}, {len(tasks)} tasks"
        work[label] += repeats * tasks.sum() / threads
        wall[label] += repeats * seconds

    total = wall.total()
    of_the_pool = (work.total() - work[HOST]) / (total - wall[HOST])
    print(f"\n{title}: {1e3 * total:.1f} ms")
    print(f"Efficiency: {of_the_pool:.0%} in the pool, {work.total() / total:.0%} with Python\n")
    print_header("Launch", "Share of the time", "Of which lost")
    for label, lost in (wall - work).most_common(10):
        print_row(label, f"{wall[label] / total:.1%}", f"{lost / total:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=32)
    parser.add_argument("--transfer-ns", type=float, help="in place of the measured time")
    arguments = parser.parse_args()

    transfer = arguments.transfer_ns / 1e9 if arguments.transfer_ns else transfer_seconds()
    print(f"{arguments.threads} threads; a cache line moves in {1e9 * transfer:.0f} ns")
    for title, launches in record(arguments.threads).items():
        report(title, launches, arguments.threads, transfer)


if __name__ == "__main__":
    main()
