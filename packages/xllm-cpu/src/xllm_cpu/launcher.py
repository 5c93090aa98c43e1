"""Kernel launches: a kernel and its arguments become a row of integers, to run or to record.

A kernel is a function `kernel(task, *arguments)`. It gets tensors and arrays as pointers, and
named tuples as named tuples of such.
"""

import operator
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from attrs import frozen
from numpy.typing import NDArray
from torch import Tensor

from xllm_cpu.jit.compiler import native, precompile
from xllm_cpu.jit.language import PointerType
from xllm_cpu.pool import LAUNCH_WORDS, Pool

ALL_ROWS = 1 << 40
"""The `rows_per_task` of a launch whose tasks each take every row."""


class Task(NamedTuple):
    """One cell of a launch's grid: rows `start:stop` in one column, and the thread that runs it."""

    start: int
    stop: int
    column: int
    thread: int


_TASK_TYPE = numba.typeof(Task(0, 0, 0, 0))


@frozen(eq=False)
class Tagged:
    """A tensor with the name of its elements' type, which torch need not have."""

    tensor: Tensor
    element: str


Kernel = Callable[..., None]
Argument = Tensor | Tagged | NDArray[Any] | int | float | tuple[Any, ...]
HostCall = Callable[[int], None]
"""Work that is no kernel. It is given the number of live rows."""
Recording = list[list[int] | HostCall]


class Launcher:
    """The way to the thread pool: calling it launches a kernel."""

    def __init__(self, threads: int, make_pool: Callable[[int], Pool] = Pool) -> None:
        self.threads = threads
        self._make_pool = make_pool
        self.check: Callable[[], None] = lambda: None
        """Called after each tape. It raises what kernels cannot."""
        self._pool: Pool | None = None
        self._recording: Recording | None = None

    @property
    def pool(self) -> Pool:
        """Started on first use, so that listing devices compiles nothing."""
        if self._pool is None:
            self._pool = self._make_pool(self.threads)
        return self._pool

    def use_own_pool(self) -> None:
        self._make_pool = Pool
        self._pool = None

    def close(self) -> None:
        """A pool's threads end with its last user."""
        self._pool = None

    def __call__(
        self,
        kernel: Kernel,
        *arguments: Argument,
        rows: int,
        rows_per_task: int = 1,
        columns: int = 1,
    ) -> None:
        words: list[int] = []
        kinds = tuple([_encode(argument, words) for argument in arguments])
        launch = [rows, rows_per_task, columns, _compile(kernel, kinds), *words]
        launch += [0] * (LAUNCH_WORDS - len(launch))

        if self._recording is None:
            self.run(np.array([launch], np.int64))
        else:
            self._recording.append(launch)

    def run(self, tape: NDArray[np.int64], live_rows: int = 0) -> None:
        self.pool.run(tape, live_rows)
        self.check()

    def call_on_host(self, call: HostCall, rows: int) -> None:
        """Run `call` between two launches, in a replay too."""
        if self._recording is None:
            call(rows)
        else:
            self._recording.append(call)

    @contextmanager
    def record(self) -> Iterator[Recording]:
        """Meanwhile launches go into a list, and do not run."""
        self._recording = []
        try:
            yield self._recording
        finally:
            self._recording = None


class DryLauncher(Launcher):
    """Runs nothing, and only notes which kernels were launched."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._launched: list[tuple[Kernel, tuple[Any, ...]]] = []

    def __call__(self, kernel: Kernel, *arguments: Argument, **grid: int) -> None:
        types = tuple(_numba_type(_encode(argument, [])) for argument in arguments)
        self._launched.append((kernel, types))

    def precompile(self, first: Kernel | None = None) -> None:
        """Compile them into the disk cache: `first`, and then from the last one backwards.

        An engine needs them in the order of their launches, so it has to wait only where both meet.
        """
        backwards = reversed(dict.fromkeys(self._launched))
        for kernel, types in sorted(backwards, key=lambda each: each[0] is not first):
            precompile(kernel, _TASK_TYPE, in_memory=types)
        self._launched.clear()


def _encode(argument: Argument, words: list[int]) -> Hashable:
    """Append the argument's words as numba lays them out in a tuple, and return its kind."""
    if isinstance(argument, int):
        words.append(argument)
        return int
    if isinstance(argument, tuple):
        field_kinds = tuple([_encode(field, words) for field in argument])
        return type(argument), field_kinds
    if isinstance(argument, Tensor):
        strides = argument.stride()
        if strides[-1] != 1 and argument.shape[-1] > 1:
            raise ValueError("a kernel needs contiguous rows")
        words += argument.data_ptr(), strides[0]
        return argument.dtype
    if isinstance(argument, np.ndarray):
        words += argument.ctypes.data, argument.strides[0] // argument.itemsize
        return argument.dtype
    if isinstance(argument, Tagged):
        _encode(argument.tensor, words)
        return argument.element
    if isinstance(argument, float):
        words += struct.unpack("q", struct.pack("d", argument))
        return float
    return _encode(operator.index(argument), words)  # one of numpy's integers


def _numba_type(kind: Hashable) -> Any:
    if kind is int:
        return numba.int64
    if kind is float:
        return numba.float64
    if isinstance(kind, tuple):
        named_tuple, field_kinds = kind
        fields = [_numba_type(each) for each in field_kinds]
        return numba.types.BaseTuple.from_types(fields, named_tuple)
    return PointerType(str(kind).removeprefix("torch."))


@cache
def _compile(kernel: Kernel, kinds: tuple[Hashable, ...]) -> int:
    """The address of the kernel for arguments of these kinds, which it reads from its launch."""
    return native(kernel, _TASK_TYPE, in_memory=tuple(map(_numba_type, kinds)))
