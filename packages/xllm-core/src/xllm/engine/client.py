"""All that `LLM` and the server see of an engine."""

import itertools
import math
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic

from xllm.engine.messages import Request, TokenEvent
from xllm.engine.protocol import (
    Abort,
    Answer,
    Command,
    EngineInfo,
    Freeze,
    GetStats,
    GiveUp,
    Question,
    Release,
    Report,
    Stopped,
    Submit,
)
from xllm.engine.stats import EngineStats
from xllm.errors import GenerationError

Sink = Callable[[TokenEvent], object]
"""Called on a thread of the client's, so it only hands the event on.

It raises `RuntimeError` if nobody can read it any more, as when its event loop has closed.
"""

CLOSED = "the engine is closed"
ASLEEP = "the model is asleep; wake it up first"
FORKED = (
    "this process was forked from one that had loaded a model, and torch's and xllm's threads do "
    "not survive a fork; start it with multiprocessing's spawn method"
)
_DRAIN_POLL_SECONDS = 0.01


class Handle(Generic[Answer]):
    """Names something that the engine holds for requests, and lets go of when this is dropped."""

    facts: Answer
    """What the engine has said of it."""

    def __init__(self, number: int) -> None:
        self.number = number


class EngineClient(ABC):
    """An engine, reached by plain messages. Its methods are safe on any thread."""

    info: EngineInfo

    def __init__(self) -> None:
        self._failure: str | None = None
        self._refusal: str | None = None
        self._sinks: dict[str, Sink] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()  # the garbage collector may close a client at any point
        forks.watch(self)

    def submit(self, requests: list[Request], sink: Sink) -> None:
        """Start requests, which get one fair share of the engine between them.

        Each gets events until its choices have finished, it is aborted, or one has an error.
        """
        with self._lock:
            self.check_running()
            self._sinks.update((request.id, sink) for request in requests)
        self._send(Submit(requests))

    def abort(self, request_ids: list[str], choice: int | None = None) -> None:
        if choice is None:
            for request_id in request_ids:
                self._sinks.pop(request_id, None)
        self._send_if_running(Abort(request_ids, choice))

    def ask(self, question: Question[Answer]) -> Answer:
        """Waits for the answer. A fault in what was asked raises `RequestError`."""
        self.check_running()
        return self._ask(question, self._new_handle())

    def hold(self, question: Question[Answer]) -> Handle[Answer]:
        """As `ask`, for a question whose result the engine keeps."""
        self.check_running()
        handle = self._new_handle()
        weakref.finalize(handle, self._send_if_running, Release(handle.number))
        handle.facts = self._ask(question, handle)
        return handle

    def stats(self) -> EngineStats:
        return self._ask(GetStats(), self._new_handle())

    def check_running(self) -> None:
        if reason := self._refusal or self._failure:
            raise GenerationError(reason)

    def freeze(self, is_frozen: bool) -> None:
        self._send_if_running(Freeze(is_frozen))

    def drain(self, refusal: str) -> None:
        """Refuse new requests with these words, and wait for the others to finish."""
        with self._lock:
            self._refusal = refusal
        self.freeze(False)
        while self._sinks:
            time.sleep(_DRAIN_POLL_SECONDS)

    def failure(self, step_timeout: float = math.inf) -> str | None:
        """Why the engine has stopped, if it has. A step longer than `step_timeout` stops it."""
        if not self._failure and self._stalled_seconds() > step_timeout:
            reason = f"the engine is hung: a step has taken more than {step_timeout:g} s"
            self._end(reason)
            self._send(GiveUp(reason))
        return self._failure

    def close(self) -> None:
        """Fail what is in flight, and wait for the engine to stop, but not for ever."""
        if self._failure != FORKED:  # or the engine is the parent's
            self._end(CLOSED)
            self._shut_down()

    def abandon_after_fork(self) -> None:
        """In the child, where the threads are gone and one may have held the lock."""
        self._lock = threading.RLock()
        self._failure = None
        self._end(FORKED)

    @abstractmethod
    def _send(self, command: Command) -> None:
        """Must not block. A finalizer may call it at any point."""

    @abstractmethod
    def _ask(self, question: Question[Answer], handle: Handle[Answer]) -> Answer:
        """`handle` numbers the question, and whatever it asks the engine to hold."""

    @abstractmethod
    def _stalled_seconds(self) -> float:
        """How long the engine has been in one step, or has shown no sign of life."""

    @abstractmethod
    def _shut_down(self) -> None: ...

    def _new_handle(self) -> Handle[Any]:
        return Handle(next(self._numbers))

    def _send_if_running(self, command: Command) -> None:
        if not self._failure:
            self._send(command)

    def _receive(self, report: Report) -> None:
        if isinstance(report, Stopped):
            self._end(report.reason)
            return

        for event in report.events:
            sink = self._sinks.get(event.request_id)
            try:
                if sink:
                    sink(event)
            except RuntimeError:
                self.abort([event.request_id])
        for request_id in report.finished:
            self._sinks.pop(request_id, None)

    def _end(self, reason: str) -> None:
        """Fail every request, and take no more. The first reason stays."""
        with self._lock:
            if self._failure:
                return
            self._failure = reason
            sinks = self._sinks
            self._sinks = {}
        for request_id, sink in list(sinks.items()):
            with suppress(RuntimeError):
                sink(TokenEvent(request_id, 0, error=reason))


class _Forks:
    """Notices that this process is a fork of one that has had an engine."""

    def __init__(self) -> None:
        self.in_child = False
        self._clients: weakref.WeakSet[EngineClient] = weakref.WeakSet()
        self._registered = False

    def watch(self, client: EngineClient) -> None:
        self._clients.add(client)
        if not self._registered and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
            self._registered = True

    def _after_fork(self) -> None:
        self.in_child = True
        for client in self._clients:
            client.abandon_after_fork()


forks = _Forks()
