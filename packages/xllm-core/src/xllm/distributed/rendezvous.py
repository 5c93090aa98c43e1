"""The store where ranks meet: what they tell each other there, and how they notice that one is lost."""

import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from xllm.distributed.placement import Placement
from xllm.errors import ConfigError, RankError, describe

JOIN_SECONDS = 600
"""How long ranks wait for each other to start."""

_meetings = itertools.count()


class Rendezvous:
    """Every rank counts up a pulse in the store. Rank 0 watches all the others', and they watch its."""

    def __init__(self, place: Placement, size: int, timeout: float) -> None:
        self.rank, self.size, self.port, self._timeout, self._host = (
            place.rank,
            size,
            place.port,
            timeout,
            place.host,
        )
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda failure: None
        self.suspect: Callable[[], str | None] = lambda: None
        """A failure that this process knows of by other means."""
        self._exchanges, self._over = itertools.count(), threading.Event()
        self._pulse: threading.Thread | None = None
        self._heard: dict[int, tuple[int, float]] = {}
        launched = (
            "TORCHELASTIC_RUN_ID" in os.environ
        )  # its store outlives a restart, and serves every model
        self._prefix = (
            f"xllm/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
            if launched
            else "xllm"
        )
        try:
            self._server = self._serve() if place.hosts_store else None
            self.store = self._connect()
        except (OSError, RuntimeError) as error:
            raise RankError(
                f"cannot meet the other ranks at {self._host}:{self.port}: {describe(error)}"
            ) from error

    def begin(self) -> None:
        if self.store.add(f"pulse/{self.rank}", 1) > 1:
            raise ConfigError(
                f"two processes are rank {self.rank}; each machine needs a node_rank of its own"
            )
        # Two threads, since a call to the store blocks for as long as the link is down.
        self._pulse = threading.Thread(
            target=self._beat, args=(self._connect(),), name="xllm-pulse", daemon=True
        )
        self._pulse.start()
        threading.Thread(target=self._watch, name="xllm-watch", daemon=True).start()

    def exchange(self, value: Any) -> Iterator[tuple[int, Any]]:
        """Every rank's value, as it comes. It crosses as JSON."""
        key, missing, began = (
            f"exchange/{next(self._exchanges)}",
            list(range(self.size)),
            time.monotonic(),
        )
        self.store.set(f"{key}/{self.rank}", json.dumps(value))
        while missing:
            for rank in [rank for rank in missing if self.store.check([f"{key}/{rank}"])]:
                missing.remove(rank)
                yield rank, json.loads(self.store.get(f"{key}/{rank}"))
            if missing and self._over.wait(0.01):
                raise RankError(self.failure)
            if missing and key == "exchange/0" and time.monotonic() - began > JOIN_SECONDS:
                raise RankError(f"ranks {missing} have not come within {JOIN_SECONDS} s")

    def agree(self, facts: dict[str, Any]) -> None:
        own = json.loads(json.dumps(facts))
        for rank, theirs in self.exchange(facts):
            if names := sorted(
                name for name in own.keys() | theirs.keys() if own.get(name) != theirs.get(name)
            ):
                pairs = (
                    f"{name} is {own.get(name)!r} on rank {self.rank} and {theirs.get(name)!r} on rank {rank}"
                    for name in names
                )
                raise ConfigError(f"the ranks differ: {'; '.join(itertools.islice(pairs, 6))}")

    def gather(self, own: Any) -> list[Any]:
        return [value for _, value in sorted(self.exchange(own))]

    def report(self, failure: str) -> None:
        """Tell the others why this rank gives up, if the store can be reached at once."""

        def write() -> None:
            with suppress(RuntimeError):
                self.store.compare_set("failure", "", f"rank {self.rank}: {failure}")

        (writer := threading.Thread(target=write, daemon=True)).start()
        writer.join(1)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """torch.distributed says only that a connection broke. The reason usually comes to light in a moment."""
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
                raise
            self._over.wait(1)
            raise RankError(self.failure or "the connection to another rank has broken") from error

    def end(self) -> None:
        self._over.set()
        if self._pulse and self._pulse is not threading.current_thread():
            self._pulse.join(0.5)  # torch prints a stack trace if the store goes during a call
        self._server = None

    def _serve(self) -> Any:
        """The socket is made here, since the store's own would listen on every address."""
        family, *_, address = socket.getaddrinfo(self._host, self.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
        self.port = listener.getsockname()[1]
        # In torch 2.7, only the store without libuv takes a socket.
        options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "use_libuv": False}
        return distributed.TCPStore(
            self._host, self.port, master_listen_fd=listener.detach(), **options
        )

    def _connect(self) -> Any:
        client = distributed.TCPStore(
            self._host, self.port, timeout=timedelta(seconds=JOIN_SECONDS)
        )
        return distributed.PrefixStore(self._prefix, client)

    def _beat(self, store: Any) -> None:
        watched = range(1, self.size) if self.rank == 0 else [0]
        try:
            while not self._over.wait(0.25):
                store.add(f"pulse/{self.rank}", 1)
                if store.check(["failure"]):
                    self._fail(store.get("failure").decode())
                for rank in watched:
                    if (count := store.add(f"pulse/{rank}", 0)) != self._heard.get(rank, (0,))[0]:
                        self._heard[rank] = count, time.monotonic()
        except RuntimeError:
            self._over.wait(1)  # an order to stop may be on its way
            self._fail("rank 0 has gone")

    def _watch(self) -> None:
        while not self._over.wait(0.1):
            silent = [
                rank
                for rank, (_, when) in list(self._heard.items())
                if time.monotonic() - when > self._timeout
            ]
            if failure := self.suspect() or (
                silent and f"rank {silent[0]} has been silent for {self._timeout:g} s"
            ):
                self._fail(failure)

    def _fail(self, failure: str) -> None:
        if not self._over.is_set():
            self.failure = failure
            self._over.set()
            self.on_failure(failure)
