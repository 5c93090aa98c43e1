"""The handle of a process that tries grammars, one at a time."""

import json
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from xllm.errors import GenerationError, RequestError
from xllm.frontend.text.grammar.source import Grammar
from xllm.frontend.text.grammar.trial import Verdict
from xllm.processes import start_module

MAX_QUEUE_SECONDS = 30


class Sandbox:
    """Gives each grammar so many seconds of CPU time. Thread-safe; its process starts on demand."""

    def __init__(self, setup: Callable[[], dict[str, Any]], seconds: float, *, stays: bool) -> None:
        self._stays = stays
        """Whether the process waits for the next grammar, or gives its memory back."""
        self._setup = setup
        self._seconds = seconds
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def try_grammar(self, grammar: Grammar) -> Verdict:
        job = {"text": grammar.lark, "may_be_gbnf": grammar.may_be_gbnf, "seconds": self._seconds}
        if not self._turn.acquire(timeout=MAX_QUEUE_SECONDS):
            raise RequestError(grammar.field, "too many grammars are being compiled; try again")
        try:
            # Twice, since something may have killed the process while it was idle.
            answer = self._ask(job) or self._ask(job)
        finally:
            if not self._stays:
                self.close()
            self._turn.release()

        if not answer:
            raise GenerationError("the process that checks grammars cannot run")
        return Verdict(**json.loads(answer))

    def close(self) -> None:
        process = self._process
        self._process = None
        if process:
            with suppress(OSError), process:  # which closes the pipes and waits
                process.kill()

    def _ask(self, job: dict[str, Any]) -> bytes:
        """The answer, or nothing if the process has died."""
        answer = b""
        try:
            process = self._process or self._start()
            assert process.stdout
            _send(process, job)
            answer = process.stdout.readline()
        except BrokenPipeError:
            pass
        finally:
            if not answer:  # also after Ctrl-C, or the next job would get this one's answer
                self.close()
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        """It exits when its input closes, and so never outlives this process."""
        self._process = start_module(
            "xllm.frontend.text.grammar", stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        _send(self._process, self._setup())
        return self._process


def _send(process: subprocess.Popen[bytes], message: dict[str, Any]) -> None:
    assert process.stdin
    process.stdin.write(json.dumps(message).encode() + b"\n")
    process.stdin.flush()
