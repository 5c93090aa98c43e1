"""How ranks notice that one is lost, since a collective cannot tell that from a slow one."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from xllm.errors import ConfigError

FAILURE_KEY = "failure"
"""Where in the store the first rank to give up says why."""

_BEAT_SECONDS = 0.25
_WATCH_SECONDS = 0.1


class _Beat(NamedTuple):
    number: int
    heard_at: float


class Heartbeat:
    """Every rank counts up in the store. Rank 0 watches all the others, and they watch rank 0."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda failure: None
        self.suspect: Callable[[], str | None] = lambda: None
        """A failure that this process knows of by other means."""
        self.stopped = threading.Event()
        """Set by a failure, and by `stop`."""

        self._rank = rank
        self._watched = range(1, size) if rank == 0 else range(1)
        self._timeout = timeout
        self._latest: dict[int, _Beat] = {}
        self._beating: threading.Thread | None = None

    def start(self, store: Any) -> None:
        """`store` is a connection that nothing else uses."""
        if store.add(f"heartbeat/{self._rank}", 1) > 1:
            raise ConfigError(
                f"two processes are rank {self._rank}; each machine needs a node_rank of its own"
            )
        # Two threads, since a call to the store blocks for as long as the link is down.
        self._beating = threading.Thread(
            target=self._beat, args=(store,), name="xllm-heartbeat", daemon=True
        )
        self._beating.start()
        threading.Thread(target=self._watch, name="xllm-watch", daemon=True).start()

    def stop(self) -> None:
        self.stopped.set()
        if self._beating and self._beating is not threading.current_thread():
            self._beating.join(0.5)  # torch prints a stack trace if the store goes during a call

    def _beat(self, store: Any) -> None:
        try:
            while not self.stopped.wait(_BEAT_SECONDS):
                store.add(f"heartbeat/{self._rank}", 1)
                if store.check([FAILURE_KEY]):
                    self._fail(store.get(FAILURE_KEY).decode())
                for rank in self._watched:
                    self._note(rank, store.add(f"heartbeat/{rank}", 0))
        except RuntimeError:
            self.stopped.wait(1)  # the command to stop may be on its way
            self._fail("rank 0 has gone")

    def _note(self, rank: int, number: int) -> None:
        """A rank that has not started yet is not counted as silent."""
        known = self._latest[rank].number if rank in self._latest else 0
        if number != known:
            self._latest[rank] = _Beat(number, time.monotonic())

    def _watch(self) -> None:
        while not self.stopped.wait(_WATCH_SECONDS):
            if failure := self.suspect() or self._silence():
                self._fail(failure)

    def _silence(self) -> str | None:
        for rank, beat in list(self._latest.items()):
            if time.monotonic() - beat.heard_at > self._timeout:
                return f"rank {rank} has been silent for {self._timeout:g} s"
        return None

    def _fail(self, failure: str) -> None:
        if not self.stopped.is_set():
            self.failure = failure
            self.stopped.set()
            self.on_failure(failure)
