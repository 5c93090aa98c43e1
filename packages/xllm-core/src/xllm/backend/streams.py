"""An ordered queue of device work, and the only way to wait for it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from attrs import frozen

if TYPE_CHECKING:
    from torch import Tensor


@frozen
class SyncStatus:
    """The outcome of waiting for an event."""

    seconds: float
    """How long the host waited."""
    error: Exception | None = None
    """What the device reported, which may stem from earlier work."""


class Stream(ABC):
    """A device's queue of work. A backend supplies `record` and `wait`."""

    def scope(self) -> AbstractContextManager[object]:
        """Within this, the calling thread's ops run on the stream."""
        return nullcontext()

    def upload(self, buffer: Tensor, values: Tensor) -> None:
        """Queue a copy of host values into a buffer of their shape. The caller may reuse them."""
        buffer.copy_(values)

    def download(self, values: Tensor) -> Tensor:
        """Queue a copy to the host. Once a later event has been waited for, it may go to `read`."""
        return values.cpu()

    def read(self, values: Tensor) -> Tensor:
        """A finished download as a plain CPU tensor."""
        return values

    @abstractmethod
    def record(self, *values: Tensor) -> object:
        """An event for all the work queued so far. Devices that wait on values use `values`."""

    @abstractmethod
    def wait(self, event: object) -> None:
        """Block until the event has happened, or raise what the device reports."""

    def seconds(self, work: Callable[[], Tensor]) -> float:
        """How long the device takes for what `work` queues. It decides between `Candidates`."""
        self.wait(self.record())
        started = time.perf_counter()
        self.wait(self.record(work()))
        return time.perf_counter() - started

    def synchronize(self, event: object) -> SyncStatus:
        started = time.perf_counter()
        failure = None
        try:
            self.wait(event)
        except Exception as error:
            failure = error
        return SyncStatus(time.perf_counter() - started, failure)


class HostStream(Stream):
    """The stream of a device whose ops are complete when they return."""

    def record(self, *values: Tensor) -> object:
        return None

    def wait(self, event: object) -> None:
        return None
