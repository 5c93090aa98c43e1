"""The thread that does all of an engine's computing, and the way to reach it from others."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from xllm.console import log
from xllm.engine.core import Engine
from xllm.engine.messages import Request, TokenEvent
from xllm.errors import GenerationError, describe

Sink = Callable[[TokenEvent], object]
"""Called on the engine's thread, so it only hands the event on."""


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None
        """Why the loop has ended, once it has."""
        self.on_end: Callable[[str | None], None] = lambda failure: None
        """Called once, with `None` if the loop was closed."""
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._sinks: dict[str, Sink] = {}
        self._ending = threading.Lock()
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="xllm-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request], sink: Sink) -> None:
        """Each request gets events until its choices have finished, it is aborted, or one has an error."""
        with self._ending:
            if self.failure:
                raise GenerationError(self.failure)
            self._sinks.update((request.id, sink) for request in requests)
            self._inbox.put(partial(self._add, requests))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._inbox.put(partial(self._abort, request_id, choice))

    def check_progress(self, timeout: float) -> None:
        """Give the engine up if its current step has taken longer than this."""
        started = self._step_started
        if started is not None and time.monotonic() - started > timeout:
            self.fail(f"the engine is hung: a step has taken more than {timeout:g} s")

    def fail(self, failure: str) -> None:
        self._end(failure, failure)

    def close(self) -> None:
        self._inbox.put(None)
        if not self.failure and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self.failure and self._read_inbox():
                self._step_started = time.monotonic()
                events = self.engine.step()
                self._step_started = None
                self._deliver(events)
        except BaseException as error:
            if not self.failure:
                log.exception("engine failed")
            self.fail(f"the engine has failed: {describe(error)}")
        self._end("the engine is closed", None)

    def _end(self, reason: str, failure: str | None) -> None:
        with self._ending:
            if self.failure:
                return
            self.failure, sinks, self._sinks = reason, self._sinks, {}
        for request_id, sink in list(sinks.items()):
            with suppress(RuntimeError):
                sink(TokenEvent(request_id, 0, error=self.failure))
        self.on_end(failure)

    def _read_inbox(self) -> bool:
        """Sleeps until there is a step to run. False once closed."""
        while not (self.engine.requests and self._inbox.empty()):
            command = self._inbox.get()
            if command is None:
                return False
            command()
        return True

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
