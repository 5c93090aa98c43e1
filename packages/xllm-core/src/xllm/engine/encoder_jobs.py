"""Long work of an encoder, such as a vision tower, which runs in pieces between the steps."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from attrs import define, field

from xllm.errors import DeviceError
from xllm.params import PRIORITIES, SamplingParams

Result = TypeVar("Result")

Pieces = Generator[Future[Any] | None, None, Result]
"""Work that pauses after each short piece. If it yields a future, it sleeps until that is done."""

Urgency = tuple[bool, int]
"""The lowest goes first."""


def urgency(params: SamplingParams) -> Urgency:
    return params.offline, PRIORITIES[params.priority]


@define(kw_only=True, eq=False)
class EncoderJob(Generic[Result]):
    """What one request needs of an encoder. Its functions are called on the stepping thread."""

    pieces: Pieces[Result]
    size: int
    """How much work it is, in a unit that all jobs share."""
    urgency: Urgency
    on_done: Callable[[Result], object]
    on_error: Callable[[Exception], object]
    may_start: Callable[[], bool] = lambda: True
    """While it says no, as when memory is short, the jobs behind it wait too."""
    awaited: Future[Any] | None = field(default=None, init=False)

    @property
    def is_asleep(self) -> bool:
        return self.awaited is not None and not self.awaited.done()

    def may_pass(self, started: "EncoderJob[Any]") -> bool:
        """Whether it may start beside a job that has started.

        So a small job never waits for a large one, and those of one urgency together hold less
        than twice the memory of the largest.
        """
        if self.urgency != started.urgency:
            return self.urgency < started.urgency
        return 2 * self.size <= started.size


class _Place(NamedTuple):
    """A place in the line. The lowest goes first."""

    urgency: Urgency
    turn: int
    arrival: int


class EncoderJobs:
    """The jobs of one engine: a line of those that wait, and a few that take turns at pieces.

    `add` and `cancel` are safe on any thread. The rest belongs to the stepping thread.
    """

    def __init__(self, call_soon: Callable[[Callable[[], None]], None]) -> None:
        """`call_soon` wakes the stepping thread, and has it call a function."""
        self._call_soon = call_soon
        self._line: list[tuple[_Place, EncoderJob[Any]]] = []
        self._started: deque[EncoderJob[Any]] = deque()
        self._turn = 0
        self._arrivals = itertools.count()

    def add(self, job: EncoderJob[Any], index_in_call: int = 0) -> None:
        """The jobs of one call come a turn apart, so that callers alternate."""
        self._call_soon(partial(self._add, job, index_in_call))

    def cancel(self, job: EncoderJob[Any]) -> None:
        """No further piece of it runs."""
        self._call_soon(partial(self._cancel, job))

    def next_job(self) -> EncoderJob[Any] | None:
        """The one whose piece is due, if any can run."""
        if self._line:
            self._start_one()
        if not self._started:
            return None
        awake = [job for job in self._started if not job.is_asleep]
        return min(awake, key=lambda job: job.urgency, default=None)

    def run_piece(self, job: EncoderJob[Any]) -> None:
        """A job's failure is its own, unless the device has failed."""
        self._started.remove(job)
        try:
            job.awaited = next(job.pieces)
        except StopIteration as end:
            job.on_done(end.value)
        except DeviceError:
            raise
        except Exception as error:
            job.on_error(error)
        else:
            self._started.append(job)
            if job.awaited:
                job.awaited.add_done_callback(self._wake)

    def clear(self) -> None:
        self._line.clear()
        self._started.clear()

    def _add(self, job: EncoderJob[Any], index_in_call: int) -> None:
        place = _Place(job.urgency, self._turn + 1 + index_in_call, next(self._arrivals))
        bisect.insort(self._line, (place, job))

    def _cancel(self, job: EncoderJob[Any]) -> None:
        if job in self._started:
            self._started.remove(job)
        else:
            self._line = [entry for entry in self._line if entry[1] is not job]
        job.pieces.close()

    def _start_one(self) -> None:
        for index, (place, job) in enumerate(self._line):
            if not all(map(job.may_pass, self._started)):
                continue
            if job.may_start():
                del self._line[index]
                self._started.appendleft(job)
                self._turn = max(self._turn, place.turn)
            return

    def _wake(self, done: Future[Any]) -> None:
        self._call_soon(lambda: None)
