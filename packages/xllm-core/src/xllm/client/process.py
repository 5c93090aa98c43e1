"""The client of an engine in a process of its own."""

import json
import signal
import subprocess
import threading
import time
from concurrent import futures
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

from attrs import evolve

from xllm.client import link
from xllm.config import EngineConfig
from xllm.console import log
from xllm.engine import protocol
from xllm.engine.client import EngineClient, Handle
from xllm.engine.loop import CLOSE_SECONDS
from xllm.engine.messages import Request
from xllm.engine.protocol import Answer
from xllm.engine.stats import EngineStats
from xllm.errors import ConfigError, DeviceError, GenerationError, describe
from xllm.params import GRAMMARS, SamplingParams
from xllm.processes import start_module
from xllm.waits import Wait, waiting_for_all

_STATS_SECONDS = 2.0
"""An engine that takes longer to report its stats is shown with its previous ones."""
_FROZEN_SECONDS = 2.0
"""A process that is silent for so long while it should be closing is killed."""
_EXIT_SECONDS = 2 * CLOSE_SECONDS
_KILL_SECONDS = 1.0  # a process that is stuck in a driver survives even SIGKILL


class _Asked(NamedTuple):
    answer: futures.Future[Any]
    handle: Handle[Any]
    """Kept until the answer comes, so that its release cannot overtake the question."""


class ProcessClient(EngineClient):
    """Starts the engine's process, and talks to it through a socket pair.

    One thread writes and another reads, so no caller blocks on a process that is frozen. The
    process exits when its end of the pair closes, and so does not outlive this one.
    """

    def __init__(self, config: EngineConfig, threads: int) -> None:
        super().__init__()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._asked: dict[int, _Asked] = {}
        self._stats: EngineStats | None = None
        self._step_seconds = 0.0
        self._silent_seconds = 0.0
        self._waits: list[Wait] = []

        handle = self._new_handle()
        try:
            start = link.pack(link.Start(config, threads), handle.number)
        except (OverflowError, UnicodeError) as error:
            problem = f"a setting cannot be sent to the engine's process: {describe(error)}"
            raise ConfigError(problem) from None
        started = self._expect(handle)
        self._launch()
        self._outbox.put(start)
        try:
            with waiting_for_all(self._waits):
                self.info = _result(started)
            self._stats = self.ask(protocol.GetStats())
        except GenerationError as error:
            self.close()
            raise DeviceError(str(error)) from None
        except Exception:
            self.close()
            raise
        except BaseException:  # Ctrl-C
            self._process.kill()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def stats(self) -> EngineStats:
        if self._reader.is_alive() and self._silent_seconds < _STATS_SECONDS:
            answer = self._put_question(protocol.GetStats(), self._new_handle())
            with suppress(futures.TimeoutError, GenerationError):
                self._stats = _result(answer, _STATS_SECONDS)
        assert self._stats
        return self._stats

    def abandon_after_fork(self) -> None:
        self._asked = {}
        super().abandon_after_fork()
        self._link.close()  # or the engine would not notice the end of its parent

    def _launch(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._process = start_module(
                "xllm.engine_process",
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self._link = link.Link(ours)

        self._writer = threading.Thread(target=self._write, name="xllm-writer", daemon=True)
        self._reader = threading.Thread(target=self._read, name="xllm-reader", daemon=True)
        self._writer.start()
        self._reader.start()

    def _send(self, command: protocol.Command) -> None:
        if isinstance(command, protocol.Submit):
            command = protocol.Submit(_for_engine(command.requests))
        self._outbox.put(link.pack(command))

    def _ask(self, question: protocol.Question[Answer], handle: Handle[Answer]) -> Answer:
        answer = self._put_question(question, handle)
        self.check_running()  # or `_end` may have missed it
        return cast(Answer, _result(answer))

    def _put_question(
        self, question: protocol.Question[Any], handle: Handle[Any]
    ) -> futures.Future[Any]:
        packed = link.pack(question, handle.number)
        answer = self._expect(handle)
        self._outbox.put(packed)
        return answer

    def _expect(self, handle: Handle[Any]) -> futures.Future[Any]:
        answer: futures.Future[Any] = futures.Future()
        self._asked[handle.number] = _Asked(answer, handle)
        return answer

    def _stalled_seconds(self) -> float:
        # One heartbeat's silence is usual.
        return self._step_seconds + max(self._silent_seconds - link.HEARTBEAT_SECONDS, 0)

    def _end(self, reason: str) -> None:
        super()._end(reason)
        for number in list(self._asked):
            self._answer(number, link.Raised.of(GenerationError(self._failure or reason)))

    def _answer(self, number: int, message: Any) -> None:
        if asked := self._asked.pop(number, None):
            asked.answer.set_result(message)

    def _shut_down(self) -> None:
        self._outbox.put(link.pack(link.Close()))
        if threading.current_thread() in (self._reader, self._writer):  # by the garbage collector
            return

        deadline = time.monotonic() + _EXIT_SECONDS
        while self._reader.is_alive() and time.monotonic() < deadline:
            if self._silent_seconds >= _FROZEN_SECONDS:
                break
            self._reader.join(0.1)
        self._process.kill()
        self._reader.join(_KILL_SECONDS)

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports it
            while packed := self._outbox.get():
                self._link.send(packed)
                del packed  # which may be an image

    def _read(self) -> None:
        try:
            while True:
                self._wait_for_message()
                self._dispatch(*self._link.receive())
        except (EOFError, OSError):
            self._end(f"the engine has failed: its process {self._how_it_ended()}")
        except Exception as error:
            log.exception("engine failed")
            self._end(f"the engine has failed: {describe(error)}")
        finally:
            self._process.kill()
            self._outbox.put(None)
            self._writer.join()
            self._link.close()

    def _wait_for_message(self) -> None:
        """Silence is counted and not timed, so a pause of this process is not the engine's."""
        while not self._link.has_message(link.HEARTBEAT_SECONDS):
            self._silent_seconds += link.HEARTBEAT_SECONDS
            if self._process.poll() is not None:  # and a child of its own keeps the socket open
                raise EOFError
        self._silent_seconds = 0.0

    def _dispatch(self, message: Any, number: int) -> None:
        if number:
            self._answer(number, message)
        elif isinstance(message, link.Heartbeat):
            self._step_seconds = message.step_seconds
            self._waits[:] = message.waits
        elif isinstance(message, link.LogLine):
            getattr(log, message.level)(**json.loads(message.fields))
        elif isinstance(message, EngineStats):
            self._stats = message
        else:
            self._receive(message)

    def _how_it_ended(self) -> str:
        try:
            status = self._process.wait(_KILL_SECONDS)
        except subprocess.TimeoutExpired:
            return "has closed its socket"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"has exited with status {status}"


def _result(answer: futures.Future[Any], seconds: float | None = None) -> Any:
    message = answer.result(seconds)
    if isinstance(message, link.Raised):
        raise message.exception()
    return message


def _for_engine(requests: list[Request]) -> list[Request]:
    """The requests without the parameters that the frontend has dealt with, which may be large."""
    distinct = {id(request.params): request.params for request in requests}
    reduced = {key: _reduced(params) for key, params in distinct.items()}
    return [evolve(request, params=reduced[id(request.params)]) for request in requests]


def _reduced(params: SamplingParams) -> SamplingParams:
    unused: dict[str, Any] = dict.fromkeys([*GRAMMARS, "max_tokens", "thinking_token_budget"])
    return evolve(
        params, stop=(), bad_words=(), cache_salt=protocol.plain_salt(params.cache_salt), **unused
    )
