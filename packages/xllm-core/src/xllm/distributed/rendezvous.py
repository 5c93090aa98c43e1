"""The store where ranks find each other, and the small values that they exchange through it."""

import itertools
import json
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from xllm.distributed.heartbeat import FAILURE_KEY, Heartbeat
from xllm.distributed.placement import Placement
from xllm.errors import ConfigError, RankError, describe

JOIN_SECONDS = 600
"""How long ranks wait for each other to start."""

_POLL_SECONDS = 0.01
_DIFFERENCES_SHOWN = 6
_models_loaded = itertools.count()


class Rendezvous:
    """One rank's connection to the store. All ranks make the same exchanges in the same order."""

    def __init__(self, placement: Placement, size: int, timeout: float) -> None:
        self.rank = placement.rank
        self.size = size
        self.port = placement.port
        self.heartbeat = Heartbeat(self.rank, size, timeout)
        self._host = placement.host
        self._prefix = _key_prefix()
        self._exchanges = itertools.count()
        try:
            self._server = self._serve() if placement.hosts_store else None
            self.store = self._connect()
        except (OSError, RuntimeError) as error:
            raise RankError(
                f"cannot meet the other ranks at {self._host}:{self.port}: {describe(error)}"
            ) from error

    def join(self, facts: dict[str, Any]) -> None:
        """Start the heartbeat, and wait for all ranks to come with the same facts."""
        self.heartbeat.start(self._connect())
        try:
            self.agree(facts, JOIN_SECONDS)
        except TimeoutError as error:
            raise RankError(str(error)) from None

    def gather(self, own: Any, timeout: float = math.inf) -> list[Any]:
        """Every rank's value, in order of rank. It crosses as JSON."""
        values = dict(self._exchange(own, timeout))
        return [values[rank] for rank in range(self.size)]

    def agree(self, facts: dict[str, Any], timeout: float = math.inf) -> None:
        """Raise as soon as any rank's facts turn out to differ."""
        own = json.loads(json.dumps(facts))
        for rank, theirs in self._exchange(facts, timeout):
            differences = [
                f"{name} is {own.get(name)!r} on rank {self.rank} "
                f"and {theirs.get(name)!r} on rank {rank}"
                for name in sorted(own.keys() | theirs.keys())
                if own.get(name) != theirs.get(name)
            ]
            if differences:
                shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
                raise ConfigError(f"the ranks differ: {shown}")

    def settle(self, subject: str, own: Any) -> Any:
        """The value of the first rank to give one for this subject. Other ranks need not ask."""
        return json.loads(self.store.compare_set(f"settled/{subject}", "", json.dumps(own)))

    def report(self, failure: str) -> None:
        """Tell the others why this rank gives up, if the store can be reached at once."""

        def write() -> None:
            with suppress(RuntimeError):
                self.store.compare_set(FAILURE_KEY, "", f"rank {self.rank}: {failure}")

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        writer.join(1)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Give the reason for a broken connection, which the heartbeat learns in a moment."""
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
                raise
            self.heartbeat.stopped.wait(1)
            reason = self.heartbeat.failure or "the connection to another rank has broken"
            raise RankError(reason) from error

    def close(self) -> None:
        self.heartbeat.stop()
        self._server = None

    def _exchange(self, own: Any, timeout: float) -> Iterator[tuple[int, Any]]:
        """Each rank with its value, as they come."""
        key = f"exchange/{next(self._exchanges)}"
        deadline = time.monotonic() + timeout
        self.store.set(f"{key}/{self.rank}", json.dumps(own))

        missing = list(range(self.size))
        while True:
            for rank in [rank for rank in missing if self.store.check([f"{key}/{rank}"])]:
                missing.remove(rank)
                yield rank, json.loads(self.store.get(f"{key}/{rank}"))
            if not missing:
                return
            if self.heartbeat.stopped.wait(_POLL_SECONDS):
                raise RankError(self.heartbeat.failure or "the ranks have stopped")
            if time.monotonic() > deadline:
                raise TimeoutError(f"ranks {missing} have not come within {timeout:g} s")

    def _serve(self) -> Any:
        """The socket is made here, since the store's own would listen on every address."""
        family, *_, address = socket.getaddrinfo(self._host, self.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
        self.port = listener.getsockname()[1]
        return distributed.TCPStore(
            self._host,
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,  # in torch 2.7, only the store without libuv takes a socket
        )

    def _connect(self) -> Any:
        timeout = timedelta(seconds=JOIN_SECONDS)
        client = distributed.TCPStore(self._host, self.port, timeout=timeout)
        return distributed.PrefixStore(self._prefix, client)


def _key_prefix() -> str:
    """torchrun's store outlives a restart, and serves every model of the program."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return "xllm"
    return f"xllm/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_models_loaded)}"
