"""The stepping thread, which does all of an engine's computing."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from xllm.console import log
from xllm.engine.client import CLOSED
from xllm.engine.core import Engine
from xllm.engine.encoder_core import EncoderEngine
from xllm.engine.encoder_jobs import EncoderJob, EncoderJobs
from xllm.engine.messages import Request, TokenEvent
from xllm.engine.protocol import Report, StepEvents, Stopped
from xllm.errors import GenerationError, describe

Result = TypeVar("Result")

CLOSE_SECONDS = 10.0
"""How long `close` waits for the step that is running."""

_CALL_POLL_SECONDS = 0.2
_FIRST_CHORE_SECONDS = 1.0
_CHORES_PER_STEP = 3  # in time; they make steps faster, so the sooner they are done the better
_LONGEST_PAUSE_SECONDS = 0.25  # between two steps, not counting the piece that passes it


class EngineLoop:
    """Runs an engine on a thread of its own. Its methods are safe on any thread."""

    def __init__(
        self, engine: Engine | EncoderEngine, chores: Iterator[None] | None = None
    ) -> None:
        """`chores` is work in short pieces. It gets idle time, and a share between steps."""
        self.engine = engine
        """Deleted when the thread ends, which frees the model and its cache."""
        self.failure: str | None = None
        """Why the loop has ended, once it has."""
        self.on_report: Callable[[Report], None] = lambda report: None
        self.on_failure: Callable[[str], None] = lambda failure: None
        self.on_exit: Callable[[bool], None] = lambda cleanly: None
        """The last thing that the thread does, once the engine is gone."""

        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.RLock()  # the garbage collector may close a loop at any point
        self._step_started: float | None = None
        self._is_frozen = False
        self._chores = chores
        self._chore_seconds = 0.0
        """How long chores may run before the next step."""
        self.encoder_jobs = EncoderJobs(self._inbox.put)
        """They get idle time before the chores do, and otherwise as much time as the steps."""
        self._encoder_seconds = 0.0
        """How long they may run before the next step."""
        self.thread = threading.Thread(target=self._run, name="xllm-engine", daemon=True)
        self.thread.start()

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far."""
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def add(self, requests: list[Request]) -> None:
        self._inbox.put(partial(self._add, requests))

    def abort(self, request_ids: list[str], choice: int | None) -> None:
        self._inbox.put(partial(self._abort, request_ids, choice))

    def freeze(self, is_frozen: bool) -> None:
        self.call_soon(partial(setattr, self, "_is_frozen", is_frozen))

    def call(self, function: Callable[[Engine], Result]) -> Result:
        """Run a function between two steps, and wait for it. If it raises, the engine fails."""
        result: Future[Result] = Future()
        self.call_soon(lambda: result.set_result(function(cast(Engine, self.engine))))
        while not wait([result], _CALL_POLL_SECONDS).done:
            if self.failure:
                raise GenerationError(self.failure)
        return result.result()

    def call_soon(self, function: Callable[[], None]) -> None:
        """Run a function between two steps, after what has been sent before it."""
        self._inbox.put(function)

    def fail(self, failure: str) -> None:
        if self._end(failure):
            self.on_failure(failure)

    def close(self) -> None:
        """End the loop, and wait for its thread, but not for ever."""
        if not self._end(CLOSED) or threading.current_thread() is self.thread:
            return

        self.thread.join(CLOSE_SECONDS)
        if self.thread.is_alive():
            log.warning("the device is still busy, so its memory is not freed yet")
            self.on_failure(f"the engine has not stopped within {CLOSE_SECONDS:g} s")

    def _end(self, reason: str) -> bool:
        """False if the loop has been ended before."""
        with self._lock:
            if self.failure:
                return False
            self.failure = reason
        self._inbox.put(None)
        self.on_report(Stopped(reason))
        return True

    def _run(self) -> None:
        cleanly = self._step_until_ended()
        del self.engine, self._chores
        self.encoder_jobs.clear()
        while not self._inbox.empty():  # a job that is left there would keep its encoder
            self._inbox.get()
        self.on_exit(cleanly)

    def _step_until_ended(self) -> bool:
        """True if the loop was closed, and nothing has failed."""
        try:
            if self._chores:
                self._wait_for_first_command()
            while self._read_inbox():
                self._step_started = time.monotonic()
                events = self.engine.step()
                self._earn_pause(self.step_seconds)
                self._step_started = None
                if events:
                    self.on_report(StepEvents(events, self._finished(events)))
            for request_id in list(self.engine.requests):
                self.engine.scheduler.finish(request_id)
        except BaseException as error:
            if not self.failure:
                log.exception("engine failed")
            failure = f"the engine has failed: {describe(error)}"
            if self._end(failure) or self.failure == CLOSED:
                self.on_failure(failure)
            return False
        return self.failure == CLOSED

    def _wait_for_first_command(self) -> None:
        """For a moment only. A chore would take the GIL from a server that is still starting."""
        with suppress(Empty):
            if command := self._inbox.get(timeout=_FIRST_CHORE_SECONDS):
                command()

    def _earn_pause(self, step_seconds: float) -> None:
        for_chores = self._chore_seconds + _CHORES_PER_STEP * step_seconds
        self._chore_seconds = min(for_chores, _LONGEST_PAUSE_SECONDS)
        for_encoders = min(self._encoder_seconds, 0) + step_seconds
        self._encoder_seconds = min(for_encoders, _LONGEST_PAUSE_SECONDS)

    def _read_inbox(self) -> bool:
        """Sleeps until there is a step to run. False once the loop has ended."""
        while not self.failure:
            is_busy = bool(self.engine.requests) and not self._is_frozen
            may_encode = not self._is_frozen and (self._encoder_seconds > 0 or not is_busy)
            has_chore = self._chores and (self._chore_seconds > 0 or not is_busy)
            if may_encode and self._inbox.empty() and (job := self.encoder_jobs.next_job()):
                self._encode(job)
                del job  # or it would be kept while the thread sleeps
            elif has_chore and self._inbox.empty():
                self._do_chore()
            elif is_busy and self._inbox.empty():
                return True
            elif command := self._inbox.get():
                command()
        return False

    def _encode(self, job: EncoderJob[Any]) -> None:
        """A piece is watched like a step, since it waits for the device too."""
        self._step_started = time.monotonic()
        self.encoder_jobs.run_piece(job)
        if self.engine.requests:
            self._encoder_seconds -= self.step_seconds
        self._step_started = None

    def _do_chore(self) -> None:
        assert self._chores
        started = time.monotonic()
        try:
            next(self._chores)
        except StopIteration:
            self._chores = None
        if self.engine.requests:
            self._chore_seconds -= time.monotonic() - started

    def _add(self, requests: list[Request]) -> None:
        self.engine.add(*requests)

    def _abort(self, request_ids: list[str], choice: int | None) -> None:
        for request_id in request_ids:
            self.engine.scheduler.finish(request_id, choice)
        if ended := [each for each in request_ids if each not in self.engine.requests]:
            self.on_report(StepEvents([], ended))

    def _finished(self, events: list[TokenEvent]) -> list[str]:
        unfinished = self.engine.requests
        return [event.request_id for event in events if event.request_id not in unfinished]
