"""The thread that does all of an engine's computing, and the way to reach it from others."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from xllm.console import log
from xllm.engine.core import Engine
from xllm.engine.request import Request, TokenEvent
from xllm.errors import GenerationError, describe

Sink = Callable[[TokenEvent], object]
"""Called on the engine's thread, so it only hands the event on."""


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: str | None = None
        """Why the loop has ended, once it has."""
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._sinks: dict[str, Sink] = {}
        self._ending = threading.Lock()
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

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        failure = "the engine is closed"
        try:
            while self._read_inbox():
                self._deliver(self.engine.step())
        except BaseException as error:
            failure = f"the engine has failed: {describe(error)}"
            log.exception("engine failed")
        with self._ending:
            self.failure = failure
        self._deliver([TokenEvent(request_id, 0, error=failure) for request_id in self._sinks])

    def _read_inbox(self) -> bool:
        """Sleeps until there is a step to run. False once closed."""
        while not (self.engine.requests and self._inbox.empty()):
            command = self._inbox.get()
            if command is None:
                return False
            command()
        return True

    def _add(self, requests: list[Request]) -> None:
        for request in requests:
            self.engine.add(request)

    def _abort(self, request_id: str, choice: int | None) -> None:
        self.engine.abort(request_id, choice)
        self._forget_if_done(request_id)

    def _deliver(self, events: list[TokenEvent]) -> None:
        for event in events:
            try:
                self._sinks[event.request_id](event)
            except RuntimeError:  # its event loop has closed
                self.engine.abort(event.request_id)
        for event in events:
            self._forget_if_done(event.request_id)

    def _forget_if_done(self, request_id: str) -> None:
        if request_id not in self.engine.requests:
            self._sinks.pop(request_id, None)
