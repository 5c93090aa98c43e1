"""The thread that does all of an engine's computing, and the way to reach it from others."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from weakref import WeakSet

from xllm.console import log
from xllm.engine.core import Engine
from xllm.engine.messages import Request, TokenEvent
from xllm.errors import GenerationError, describe

Sink = Callable[[TokenEvent], object]
"""Called on the engine's thread, so it only hands the event on."""

CLOSE_SECONDS = 10.0
"""How long `close` waits for the step that is running."""

FORKED = (
    "this process was forked from one that had loaded a model, and torch's and xllm's threads do "
    "not survive a fork; start it with multiprocessing's spawn method"
)


class EngineLoop:
    """Runs an engine on a thread of its own. Its methods are safe on any thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        """Deleted when the thread ends, which frees the model and its cache."""
        self.failure: str | None = None
        """Why the loop has ended, once it has."""
        self.on_failure: Callable[[str], None] = lambda failure: None
        self.on_exit: Callable[[bool], None] = lambda cleanly: None
        """The last thing that the engine's thread does, once the engine is gone."""

        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._sinks: dict[str, Sink] = {}
        self._lock = threading.RLock()  # the garbage collector may close a loop at any point
        self._closing = False
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="xllm-engine", daemon=True)
        self._thread.start()
        forks.watch(self)

    def submit(self, requests: list[Request], sink: Sink) -> None:
        """Start requests, which get one fair share of the engine between them.

        Each gets events until its choices have finished, it is aborted, or one has an error.
        """
        with self._lock:
            self.check_running()
            self._sinks.update((request.id, sink) for request in requests)
            self._inbox.put(partial(self._add, requests))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._inbox.put(partial(self._abort, request_id, choice))

    def check_running(self) -> None:
        if self.failure:
            raise GenerationError(self.failure)

    def check_progress(self, timeout: float) -> None:
        """Give the engine up if its current step has taken longer than this."""
        started = self._step_started
        if started is not None and time.monotonic() - started > timeout:
            self.fail(f"the engine is hung: a step has taken more than {timeout:g} s")

    def fail(self, failure: str) -> None:
        if self._end(failure):
            self.on_failure(failure)

    def close(self) -> None:
        """Fail what is in flight, and wait for the thread, but not for ever."""
        with self._lock:
            if self.failure:
                return
            self._closing = True
            self._end("the engine is closed")
        if threading.current_thread() is self._thread:
            return

        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning("the device is still busy, so its memory is not freed yet")
            self.on_failure(f"the engine has not stopped within {CLOSE_SECONDS:g} s")

    def abandon_after_fork(self) -> None:
        """In the child, where the thread is gone and another may have held the lock."""
        self._lock = threading.RLock()
        self._end(FORKED)

    def _end(self, reason: str) -> bool:
        """Fail every request, and take no more. False if that has been done before."""
        with self._lock:
            if self.failure:
                return False
            self.failure = reason
            sinks = self._sinks
            self._sinks = {}
        self._inbox.put(None)
        for request_id, sink in list(sinks.items()):
            with suppress(RuntimeError):  # its event loop has closed
                sink(TokenEvent(request_id, 0, error=reason))
        return True

    def _run(self) -> None:
        cleanly = self._step_until_ended()
        del self.engine
        self.on_exit(cleanly)

    def _step_until_ended(self) -> bool:
        """True if the loop was closed, and nothing has failed."""
        try:
            while self._read_inbox():
                self._step_started = time.monotonic()
                events = self.engine.step()
                self._step_started = None
                self._deliver(events)
            for request_id in list(self.engine.requests):
                self.engine.scheduler.finish(request_id)
        except BaseException as error:
            if not self.failure:
                log.exception("engine failed")
            failure = f"the engine has failed: {describe(error)}"
            if self._end(failure) or self._closing:
                self.on_failure(failure)
            return False
        return self._closing

    def _read_inbox(self) -> bool:
        """Sleeps until there is a step to run. False once the loop has ended."""
        while not self.failure:
            if self.engine.requests and self._inbox.empty():
                return True
            if command := self._inbox.get():
                command()
        return False

    def _add(self, requests: list[Request]) -> None:
        self.engine.add(*requests)

    def _abort(self, request_id: str, choice: int | None) -> None:
        self.engine.scheduler.finish(request_id, choice)
        self._forget_if_done(request_id)

    def _deliver(self, events: list[TokenEvent]) -> None:
        for event in events:
            try:
                if sink := self._sinks.get(event.request_id):
                    sink(event)
            except RuntimeError:  # its event loop has closed
                self.engine.scheduler.finish(event.request_id)
        for event in events:
            self._forget_if_done(event.request_id)

    def _forget_if_done(self, request_id: str) -> None:
        if request_id not in self.engine.requests:
            self._sinks.pop(request_id, None)


class _Forks:
    """Notices that this process is a fork of one in which an engine has run."""

    def __init__(self) -> None:
        self.in_child = False
        self._loops: WeakSet[EngineLoop] = WeakSet()
        self._registered = False

    def watch(self, loop: EngineLoop) -> None:
        self._loops.add(loop)
        if not self._registered and hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
            self._registered = True

    def _after_fork(self) -> None:
        self.in_child = True
        for loop in self._loops:
            loop.abandon_after_fork()


forks = _Forks()
