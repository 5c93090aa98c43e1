"""The one place where the engine waits for a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import Stream
from xllm.engine.stats import DeviceStats
from xllm.errors import DeviceError, describe


class Fetch(NamedTuple):
    copies: list[Tensor]
    event: object


class CheckedStream:
    """A backend's stream, whose status is always checked and whose waits are timed."""

    def __init__(self, stream: Stream, stats: DeviceStats) -> None:
        self._stream, self._stats = stream, stats

    @contextmanager
    def scope(self) -> Iterator[None]:
        with torch.no_grad(), self._stream.scope():
            yield

    def upload(self, buffer: Tensor, values: NDArray[np.int32]) -> Tensor:
        self._stream.upload(buffer, torch.from_numpy(values))
        return buffer

    def place(self, values: Tensor, device: torch.device) -> Tensor:
        """A copy of host values on the device."""
        buffer = torch.empty(values.shape, dtype=values.dtype, device=device)
        self._stream.upload(buffer, values)
        return buffer

    def fetch(self, *values: Tensor) -> list[Tensor]:
        """Wait for all work so far, and return these on the host."""
        return self.finish(self.start_fetch(*values))

    def start_fetch(self, *values: Tensor) -> Fetch:
        copies = [self._stream.download(value) for value in values]
        return Fetch(copies, self._stream.record(*copies))

    def finish(self, fetch: Fetch) -> list[Tensor]:
        status = self._stream.synchronize(fetch.event)
        self._stats.stream_waits += 1
        self._stats.stream_wait_seconds += status.seconds
        if status.error is not None:
            self._stats.stream_errors += 1
            raise DeviceError(f"the device reported {describe(status.error)}") from status.error
        return list(map(self._stream.read, fetch.copies))
