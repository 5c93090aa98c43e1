"""Cases about connections. Most need no API key."""

import re
import socket
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain, repeat

from hostile_inputs.client import API_KEY, Action, Client, Outcome, case, post

OPEN_FILES = 1024
"""The server's limit, which is a common default."""

MIB = 2**20
_HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n"
_ONE_TOKEN = post("/v1/completions", prompt="Hello", max_tokens=1)


def _post_head(length: int) -> bytes:
    lines = [
        "POST /v1/completions HTTP/1.1",
        "Host: x",
        f"Authorization: Bearer {API_KEY}",
        "Content-Type: application/json",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def _pour(start: bytes, filler: bytes, mebibytes: int) -> Action:
    """Send `start`, and then `filler` until the server hangs up or the amount is reached."""
    block = filler * (MIB // len(filler))

    def action(client: Client) -> list[Outcome]:
        with client.connect() as connection:
            return [_send_all(connection, chain([start], repeat(block, mebibytes)))]

    return action


def _send_all(connection: socket.socket, blocks: Iterable[bytes]) -> Outcome:
    sent = 0
    try:
        for block in blocks:
            connection.sendall(block)
            sent += len(block)
    except OSError:
        return Outcome("closed", f"after {sent // MIB} MiB")
    return Outcome("taken", f"{sent // MIB} MiB", is_fault=True)


def _hold(count: int, data: bytes) -> Action:
    """Open connections that send `data` and then nothing. A real request must still succeed."""

    def action(client: Client) -> list[Outcome]:
        with ExitStack() as stack:
            for _ in range(count):
                connection = stack.enter_context(client.connect())
                with suppress(ConnectionError):
                    connection.sendall(data)
            return [_must_succeed(client)]

    return action


def _must_succeed(client: Client) -> Outcome:
    outcome = client.send(_ONE_TOKEN, patience=120)
    return outcome._replace(is_fault=outcome.status != "200")


@case
def idle_connections(scale: int) -> Action:
    return _hold(1100 * scale, b"")


@case
def unfinished_heads(scale: int) -> Action:
    return _hold(1100 * scale, _HEALTH + b"Cookie: " + b"a" * 60_000)


@case
def unfinished_small_bodies(scale: int) -> Action:
    return _hold(1100 * scale, _post_head(100) + b"{")


@case
def unfinished_large_bodies(scale: int) -> Action:
    return _hold(16 * scale, _post_head(16 * MIB) + b" " * (15 * MIB))


@case
def endless_header(scale: int) -> Action:
    return _pour(_HEALTH + b"Cookie: ", b"a", 600 * scale)


@case
def endless_headers(scale: int) -> Action:
    return _pour(_HEALTH, b"a: b\r\n", 600 * scale)


@case
def body_to_health(scale: int) -> Action:
    return _pour(_HEALTH + b"Content-Length: 10000000000\r\n\r\n", b"a", 600 * scale)


@case
def tiny_chunks_to_health(scale: int) -> Action:
    return _pour(_HEALTH + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\na\r\n", 60 * scale)


@case
def pipelined_requests(scale: int) -> Action:
    return _pour(b"", _HEALTH + b"\r\n", 60 * scale)


@case
def unread_replies(scale: int) -> Action:
    request = post("/v1/completions", prompt=[9] * 500, echo=True, logprobs=100, n=8, max_tokens=0)

    def action(client: Client) -> list[Outcome]:
        def ask(connection: socket.socket) -> Outcome:
            connection.sendall(_post_head(len(request.content)) + request.content)
            try:
                status = re.match(rb"HTTP/1.1 (\d+)", connection.recv(64))
            except TimeoutError:
                return Outcome("hung up")
            if not status:
                return Outcome("broken", is_fault=True)
            return Outcome(status[1].decode(), is_fault=int(status[1]) >= 500)

        with ExitStack() as stack, ThreadPoolExecutor(2 * scale) as pool:
            connections = [stack.enter_context(client.connect()) for _ in range(2 * scale)]
            return list(pool.map(ask, connections))

    return action


@case
def starvation(scale: int) -> Action:
    """A one-token request must be answered while most of a bulk is still unfinished."""
    prompts = [f"Story {number}:" for number in range(4096)]
    bulk = post("/v1/completions", prompt=prompts, max_tokens=500, ignore_eos=True)

    def action(client: Client) -> list[Outcome]:
        total = len(prompts) * scale
        with ExitStack() as stack:
            for _ in range(scale):
                connection = stack.enter_context(client.connect())
                connection.sendall(_post_head(len(bulk.content)) + bulk.content)
            while client.sequences() < total * 0.9:  # the observer caps the time
                time.sleep(0.1)

            started = time.monotonic()
            outcome = _must_succeed(client)
            seconds = time.monotonic() - started
            left = client.sequences()

        message = f"one token took {seconds:.1f} s, with {left} sequences left"
        return [Outcome(outcome.status, message, outcome.is_fault or left < total * 0.8)]

    return action
