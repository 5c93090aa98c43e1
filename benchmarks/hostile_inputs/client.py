"""A plain HTTP client for the benchmark's own server, and the form of a case."""

import http.client
import json
import re
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from attrs import frozen

from harness import Server

HOST = "127.0.0.1"
API_KEY = "hostile"
HEADERS = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}

_FAILED_EVENT = re.compile(rb'"(type|code)":"(server|api)_error"')
_MESSAGE = re.compile(rb'"message":"((?:[^"\\]|\\.)*)')


class Outcome(NamedTuple):
    """How one request or connection ended: a status, or a word such as `closed`."""

    status: str
    message: str = ""
    is_fault: bool = False


class Post(NamedTuple):
    """A request that is ready to send."""

    path: str
    content: bytes


def post(path: str, **body: Any) -> Post:
    return Post(path, json.dumps(body, separators=(",", ":")).encode())


@frozen
class Client:
    """Talks to one server on loopback."""

    server: Server
    patience: float
    """Seconds after which a client hangs up on a reply."""

    @property
    def port(self) -> int:
        return int(self.server.url.rpartition(":")[2])

    def connect(self) -> socket.socket:
        return socket.create_connection((HOST, self.port), self.patience)

    def http(self, timeout: float = 300) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(HOST, self.port, timeout=timeout)

    def get(self, path: str) -> tuple[int, bytes]:
        with closing(self.http()) as connection:
            connection.request("GET", path, headers=HEADERS)
            response = connection.getresponse()
            return response.status, response.read()

    def sequences(self) -> int:
        """How many are running or waiting."""
        return self._sum_gauges(b"running_sequences|waiting_sequences")

    def active_requests(self) -> int:
        return self._sum_gauges(b"active_requests")

    def _sum_gauges(self, names: bytes) -> int:
        _, text = self.get("/metrics")
        values = re.findall(rb"^xllm_(?:%b) (\S+)" % names, text, re.MULTILINE)
        return int(sum(map(float, values)))

    def send(self, request: Post, patience: float | None = None) -> Outcome:
        """Keeps only the end of the reply, where a stream has its error."""
        patience = patience or self.patience
        deadline = time.monotonic() + patience
        with closing(self.http(patience)) as connection:
            try:
                connection.request("POST", request.path, request.content, HEADERS)
                response = connection.getresponse()
                tail = b""
                while data := response.read1(2**20):
                    tail = tail[-(2**12) :] + data
                    if time.monotonic() > deadline:
                        raise TimeoutError
            except TimeoutError:
                return Outcome("hung up")
            except (ConnectionError, http.client.HTTPException) as error:
                return Outcome("broken", repr(error), is_fault=True)
        return _outcome(response.status, tail)

    def send_together(self, requests: list[Post]) -> list[Outcome]:
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(self.send, requests))


def _outcome(status: int, tail: bytes) -> Outcome:
    found = _MESSAGE.search(tail)
    message = found[1].decode() if found else ""
    if status == 200 and _FAILED_EVENT.search(tail):
        return Outcome("500 in stream", message, is_fault=True)
    return Outcome(str(status), message, is_fault=status >= 500)


Action = Callable[[Client], list[Outcome]]
Case = Callable[[int], list[Post] | Action]
"""Given the scale, 1 or 10, it returns requests to send at once, or a function to run."""

CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__.replace("_", "-")] = function
    return function
