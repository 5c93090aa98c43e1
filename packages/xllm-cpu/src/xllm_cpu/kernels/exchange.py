"""Exchanges through shared memory: each rank writes its part, meets the others, and reads theirs.

A rank has two slots, which it uses in turn. It can be only one meeting ahead of another, so nobody
is still reading the slot that it writes.
"""

import select
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from xllm_cpu.jit.atomics import poll, read, spin, write
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import load_part, store_part
from xllm_cpu.launcher import ALL_ROWS, Kernel, Launcher, Task
from xllm_cpu.machine import WIDTH
from xllm_cpu.memory import LINE_WORDS
from xllm_cpu.shared_memory import SharedMemory

_SLOT_FLOATS = 1 << 21
_LINE_BYTES = 8 * LINE_WORDS
_ROWS_PER_TASK = 4

_SPINS_BEFORE_POLLING = 20_000  # some milliseconds
_MOST_POLLS = 600_000  # of a millisecond: a last resort, as with gloo
_POLLFD = np.dtype([("descriptor", np.int32), ("events", np.int16), ("happened", np.int16)])
_POLLFD_BYTES = _POLLFD.itemsize

# The words of a rank's own state.
_MEETINGS = 0
_LOST_RANK = 1
_NOBODY = -1


class _Board(NamedTuple):
    """What the kernels of one rank know."""

    slots: Pointer
    arrivals: int
    """The address of a cache line for each rank, with the meetings that it has come to."""
    lifelines: int
    """The address of a `pollfd` for each rank."""
    state: Pointer
    rank: int
    ranks: int


@function
def _slot(board: _Board, rank: int, meeting: int) -> Pointer:
    return at(board.slots, 2 * rank + meeting % 2)


@function
def _copy(target: Pointer, source: Pointer, width: int) -> None:
    for i in range(0, width, WIDTH):
        store_part(target + i, load_part(source + i, width - i), width - i)


def _post(task: Task, board: _Board, x: Pointer, width: int) -> None:
    slot = _slot(board, board.rank, board.state[_MEETINGS] + 1)
    for row in range(task.start, task.stop):
        _copy(slot + row * width, at(x, row), width)


@function
def _wait_for(board: _Board, rank: int, meeting: int) -> bool:
    """Whether that rank comes to the meeting."""
    arrival = rank * LINE_WORDS
    lifeline = board.lifelines + rank * _POLLFD_BYTES
    turns = 0
    while read(board.arrivals, arrival) < meeting:
        turns = spin(turns)
        polls = turns - _SPINS_BEFORE_POLLING
        if polls > 0 and (poll(lifeline, 1, 1) or polls > _MOST_POLLS):
            break
    return bool(read(board.arrivals, arrival) >= meeting)


def _meet(task: Task, board: _Board) -> None:
    if board.state[_LOST_RANK] != _NOBODY:
        return
    meeting = board.state[_MEETINGS] + 1
    board.state[_MEETINGS] = meeting
    write(board.arrivals, board.rank * LINE_WORDS, meeting)

    for rank in range(board.ranks):
        if not _wait_for(board, rank, meeting):
            board.state[_LOST_RANK] = rank
            return


def _add_up(task: Task, board: _Board, out: Pointer, width: int) -> None:
    meeting = board.state[_MEETINGS]
    for row in range(task.start, task.stop):
        for i in range(0, width, WIDTH):
            offset = row * width + i
            total = load_part(_slot(board, 0, meeting) + offset, width - i)
            for rank in range(1, board.ranks):
                total = total + load_part(_slot(board, rank, meeting) + offset, width - i)
            store_part(at(out, row) + i, total, width - i)


def _fetch(task: Task, board: _Board, out: Pointer, rank: int, width: int) -> None:
    slot = _slot(board, rank, board.state[_MEETINGS])
    for row in range(task.start, task.stop):
        _copy(at(out, row), slot + row * width, width)


class Exchange:
    """One rank's sums and gathers of `[rows, width]`. What exceeds a slot goes in pieces."""

    @staticmethod
    def bytes_for(ranks: int) -> int:
        return ranks * (_LINE_BYTES + 2 * _SLOT_FLOATS * torch.float32.itemsize)

    def __init__(self, launch: Launcher, shared: SharedMemory, rank: int, ranks: int) -> None:
        self._launch = launch
        self._shared = shared
        self._lifelines = np.array(
            [(shared.lifelines.get(each, _NOBODY), select.POLLIN, 0) for each in range(ranks)],
            _POLLFD,
        )

        state = np.array([0, _NOBODY], np.int64)
        slots = shared.bytes[ranks * _LINE_BYTES :].view(torch.float32).view(2 * ranks, -1)
        self._board = _Board(
            slots=slots,
            arrivals=shared.bytes.data_ptr(),
            lifelines=self._lifelines.ctypes.data,
            state=state,
            rank=rank,
            ranks=ranks,
        )

        def check() -> None:
            if state[_LOST_RANK] != _NOBODY:
                raise distributed.DistError(f"rank {state[_LOST_RANK]} did not come to an exchange")

        launch.check = check

    def sum(self, x: Tensor) -> Tensor:
        """The sum is written over `x`."""
        for columns in _pieces(len(x), x.shape[1]):
            piece = x[:, columns]
            self._post_and_meet(piece)
            self._by_rows(_add_up, piece, piece.shape[1])
        return x

    def gather(self, x: Tensor, widths: list[int]) -> Tensor:
        out = torch.empty(len(x), sum(widths), dtype=torch.float32)
        parts = out.split_with_sizes(widths, dim=1)
        for columns in _pieces(len(x), max(widths)):
            self._post_and_meet(x[:, columns])
            for rank, part in enumerate(parts):
                piece = part[:, columns]
                self._by_rows(_fetch, piece, rank, piece.shape[1])
        return out

    def _post_and_meet(self, x: Tensor) -> None:
        self._by_rows(_post, x, x.shape[1])
        self._launch(_meet, self._board, rows=len(x), rows_per_task=ALL_ROWS)

    def _by_rows(self, kernel: Kernel, x: Tensor, *arguments: int) -> None:
        self._launch(kernel, self._board, x, *arguments, rows=len(x), rows_per_task=_ROWS_PER_TASK)


def _pieces(rows: int, width: int) -> list[slice]:
    """Runs of columns that fit in a slot."""
    step = _SLOT_FLOATS // max(rows, 1)
    return [slice(start, start + step) for start in range(0, width, step)]
