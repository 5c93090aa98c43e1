"""The one place where the engine waits for a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend import Stream
from xllm.engine.stats import DeviceStats
from xllm.errors import DeviceError, describe


class Fetch(NamedTuple):
    """Copies to the host that are complete once the event has happened."""

    copies: list[Tensor]
    event: object


class CheckedStream:
    """A backend's stream, whose status is always checked and whose waits are timed."""

    def __init__(self, stream: Stream, stats: DeviceStats) -> None:
        self._stream = stream
        self._stats = stats

    @contextmanager
    def scope(self) -> Iterator[None]:
        with torch.no_grad(), self._stream.scope():
            yield

    def upload(self, buffer: Tensor, values: Tensor) -> None:
        self._stream.upload(buffer, values)

    def to_device(self, values: Tensor, device: torch.device) -> Tensor:
        """A copy of host values on the device."""
        buffer = torch.empty(values.shape, dtype=values.dtype, device=device)
        self._stream.upload(buffer, values)
        return buffer

    def fetch(self, *values: Tensor) -> list[Tensor]:
        """Wait for all work so far, and return these on the host."""
        return self.finish(self.start_fetch(*values))

    def wait(self, *values: Tensor) -> None:
        """Wait for all work so far, which has made these. They stay on the device."""
        self.finish(Fetch([], self._stream.record(*values)))

    def start_fetch(self, *values: Tensor) -> Fetch:
        copies = [self._stream.download(value) for value in values]
        return Fetch(copies, self._stream.record(*copies))

    def finish(self, *fetches: Fetch) -> list[Tensor]:
        """Wait for the last of these, and return the values of all."""
        status = self._stream.synchronize(fetches[-1].event)
        self._stats.stream_waits += 1
        self._stats.stream_wait_seconds += status.seconds
        if status.error is not None:
            self._stats.stream_errors += 1
            raise DeviceError(f"the device reported {describe(status.error)}") from status.error
        return [self._stream.read(copy) for fetch in fetches for copy in fetch.copies]
