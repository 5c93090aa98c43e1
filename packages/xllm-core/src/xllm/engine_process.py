"""The program of an engine's own process. Its argument is the socket to its frontend."""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

import structlog

from xllm.client import link
from xllm.console import log
from xllm.engine.protocol import Question
from xllm.errors import XllmError
from xllm.waits import current_waits, waiting_for
from xllm.worker import heap

if TYPE_CHECKING:
    from xllm.client.service import EngineService

_TRIM_SECONDS = 1.0
_MAX_QUESTION_THREADS = 1024
"""They start on demand, one for each thread of the frontend that waits for an answer."""


class _Process:
    """Serves one frontend, and exits as soon as that has gone."""

    def __init__(self, descriptor: int) -> None:
        self._link = link.Link(Connection(descriptor))
        self._service: EngineService | None = None
        self._questions = ThreadPoolExecutor(_MAX_QUESTION_THREADS, "xllm-question")
        self._closing = threading.Event()

    def run(self) -> NoReturn:
        try:
            start, number = self._link.receive()
        except (EOFError, OSError):
            os._exit(1)
        self._forward_logs()
        threading.Thread(target=self._read, name="xllm-reader", daemon=True).start()
        threading.Thread(target=self._beat, name="xllm-beat", daemon=True).start()

        try:
            service = _start(start)
        except Exception as error:
            self._raise(error, number)
            os._exit(1)
        self._service = service
        service.report_to(self._send)
        self._send(service.info, number)

        while not self._closing.wait(_TRIM_SECONDS):
            heap.trim()
        service.close()
        self._send(service.stats())
        sys.stdout.flush()
        os._exit(0)  # a hung device would hold up a normal exit for ever

    def _send(self, message: Any, number: int = 0) -> None:
        try:
            self._link.send(link.pack(message, number))
        except OSError:
            os._exit(1)

    def _raise(self, error: Exception, number: int) -> None:
        if not isinstance(error, XllmError | OSError):
            log.error("unexpected error in the engine's process", exc_info=error)
        self._send(link.Raised.of(error), number)

    def _read(self) -> NoReturn:
        try:
            while True:
                self._dispatch(*self._link.receive())
        except (EOFError, OSError):
            pass
        except Exception:
            log.exception("engine failed")
        os._exit(1)

    def _dispatch(self, message: Any, number: int) -> None:
        if isinstance(message, link.Close):
            self._closing.set()
            return

        assert self._service
        if isinstance(message, Question):
            self._questions.submit(self._answer, self._service, message, number)
        else:
            self._service.run(message)

    def _answer(self, service: "EngineService", question: Question[Any], number: int) -> None:
        try:
            self._send(service.answer(question, number), number)
        except Exception as error:
            self._raise(error, number)

    def _beat(self) -> NoReturn:
        while True:
            time.sleep(link.HEARTBEAT_SECONDS)
            service = self._service
            step_seconds = service.loop.step_seconds if service else 0.0
            self._send(link.Heartbeat(step_seconds, current_waits()))

    def _forward_logs(self) -> None:
        def forward(logger: object, level: str, fields: Mapping[str, Any]) -> NoReturn:
            level = "error" if level == "exception" else level
            self._send(link.LogLine(level, json.dumps(fields, default=str)))
            raise structlog.DropEvent

        structlog.configure(processors=[structlog.processors.format_exc_info, forward])
        logging.basicConfig(handlers=[_ToStructlog()], level=logging.WARNING, force=True)
        logging.captureWarnings(True)


class _ToStructlog(logging.Handler):
    """Passes on the `logging` records of libraries."""

    def emit(self, record: logging.LogRecord) -> None:
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write(record.getMessage(), exc_info=record.exc_info)


def _start(start: link.Start) -> "EngineService":
    with heap.loading():
        # These are slow to import, and the frontend may go meanwhile.
        with waiting_for("Importing torch in the engine's process"):
            import torch

            from xllm import startup

        torch.set_num_threads(start.threads)
        return startup.start(startup.prepare(start.config))


if __name__ == "__main__":
    # A service manager signals every process, and the frontend still needs this one to drain.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    _Process(int(sys.argv[1])).run()
