"""Turn a kernel and Python arguments into a launch, and run it or record it.

A kernel is `kernel(arguments, start, stop, column, thread)`: `arguments[0]` is the tuple that it
was launched with, and its task is rows `start:stop` in one column of the grid.
"""

import struct
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xllm_cpu.jit.compiler import native
from xllm_cpu.jit.language import PointerType
from xllm_cpu.pool import LAUNCH_WORDS, Pool

ALL_ROWS = 1 << 40
"""As `rows_per_task`."""


class Tagged(NamedTuple):
    """A tensor with the name of its elements' kind, which torch need not have a type for."""

    tensor: Tensor
    element: str


Kernel = Callable[[Any, int, int, int, int], None]
Interlude = Callable[[int], None]
"""Work that is no kernel, given the number of live rows."""
Argument = Tensor | Tagged | NDArray[Any] | int | float


class Launcher:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.recording: list[list[int] | Interlude] | None = None
        """While this is a list, launches go into it instead of running."""

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.threads)

    def __call__(
        self,
        kernel: Kernel,
        *arguments: Argument,
        rows: int,
        rows_per_task: int = 1,
        columns: int = 1,
    ) -> None:
        kinds, words = zip(*map(_encode, arguments), strict=True)
        launch = [
            _address(kernel, kinds),
            rows,
            rows_per_task,
            columns,
            *(word for each in words for word in each),
        ]
        launch += [0] * (LAUNCH_WORDS - len(launch))
        if self.recording is None:
            self.pool.run(np.array([launch], np.int64))
        else:
            self.recording.append(launch)

    def between(self, interlude: Interlude, rows: int) -> None:
        if self.recording is None:
            interlude(rows)
        else:
            self.recording.append(interlude)


def _encode(argument: Argument) -> tuple[Any, tuple[int, ...]]:
    """The argument's kind, and its words as numba lays them out in a tuple."""
    if isinstance(argument, Tensor):
        strides = argument.stride()
        if strides[-1] != 1 and argument.shape[-1] > 1:
            raise ValueError("a kernel needs contiguous rows")
        return argument.dtype, (argument.data_ptr(), strides[0])
    if isinstance(argument, Tagged):
        return argument.element, _encode(argument.tensor)[1]
    if isinstance(argument, np.ndarray):
        return argument.dtype, (argument.ctypes.data, argument.strides[0] // argument.itemsize)
    if isinstance(argument, float):
        return "float", struct.unpack("q", struct.pack("d", argument))
    return "int", (argument,)


@cache
def _address(kernel: Kernel, kinds: tuple[Any, ...]) -> int:
    scalars = {"float": numba.float64, "int": numba.int64}
    names = [str(kind).removeprefix("torch.") for kind in kinds]
    arguments = numba.types.Tuple([scalars.get(name) or PointerType(name) for name in names])
    return int(native(kernel, numba.types.CPointer(arguments), *[numba.int64] * 4).address)
