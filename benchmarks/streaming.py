"""Tokens a second that HTTP streams to many clients, from a device that takes no time.

The server, its engine and the clients share this machine's cores. Each client keeps one streamed
request going on a raw socket, and the tokens are counted from the replies' `usage`.
"""

import argparse
import json
import os
import re
import selectors
import socket
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from harness import SMALL_MODEL, print_header, print_row, register_plugin, serve

_USAGE = re.compile(rb'"completion_tokens":(\d+)')
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_TAIL_BYTES = 512  # the usage, and what follows it


class Client:
    """One connection, which sends its request again whenever the reply has ended."""

    def __init__(self, port: int, request: bytes, replies: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.replies_left = replies
        self.tokens = 0
        self._request = request
        self._tail = b""

    def send(self) -> None:
        self._tail = b""
        self.socket.sendall(self._request)

    def read(self) -> None:
        data = self.socket.recv(2**18)
        if not data or (not self._tail and not data.startswith(b"HTTP/1.1 200")):
            raise SystemExit(f"the request has failed: {data[:500]!r}")
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if not self._tail.endswith(_LAST_CHUNK):
            return

        usage = _USAGE.search(self._tail)
        if usage is None:
            raise SystemExit(f"the stream has failed: {self._tail!r}")
        self.tokens += int(usage[1])
        self.replies_left -= 1
        if self.replies_left:
            self.send()


def chat_request(tokens: int) -> bytes:
    body = {
        "messages": [{"role": "user", "content": "Tell me a story about a lighthouse."}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    data = json.dumps(body).encode()
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    return head.encode() + data


def run_clients(port: int, count: int, replies: int, tokens: int) -> int:
    """Returns the tokens that all of them have received."""
    clients = [Client(port, chat_request(tokens), replies) for _ in range(count)]
    with selectors.DefaultSelector() as selector:
        for client in clients:
            selector.register(client.socket, selectors.EVENT_READ, client)
            client.send()

        while selector.get_map():
            ready = selector.select(timeout=120)
            if not ready:
                raise SystemExit("the server has stopped answering")
            for key, _ in ready:
                key.data.read()
                if not key.data.replies_left:
                    selector.unregister(key.fileobj)
                    key.data.socket.close()
    return sum(client.tokens for client in clients)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)


def measure(server_pid: int, port: int, options: argparse.Namespace) -> None:
    server = psutil.Process(server_pid)
    groups = [[server], server.children(), [psutil.Process()]]

    before = list(map(cpu_seconds, groups))
    started = time.perf_counter()
    tokens = run_clients(port, options.clients, options.replies, options.tokens)
    seconds = time.perf_counter() - started

    spent = [cpu_seconds(group) - start for group, start in zip(groups, before, strict=True)]
    costs = [f"{1e6 * each / tokens:.1f}" for each in (*spent, sum(spent))]
    print_row(f"{tokens:,}", f"{tokens / seconds:,.0f}", *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="its weights are not read")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="in a reply")
    parser.add_argument("--replies", type=int, default=4, help="for each client, in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine-mode", default="auto")
    options = parser.parse_args()

    flags = [
        "--device=null",
        "--load-format=dummy",
        "--max-tokens-for-graph-mode=0",
        f"--engine-mode={options.engine_mode}",
        f"--max-concurrent-requests={2 * options.clients}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        register_plugin(Path(folder), "xllm-null", "null = null_backend")
        paths = [folder, str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

        with serve(options.model, *flags) as server:
            port = urlsplit(server.url).port
            assert port
            run_clients(port, options.clients, replies=1, tokens=8)  # to warm up

            costs = [f"{name}, µs of CPU a token" for name in ("Server", "Engine", "Clients")]
            print_header("Tokens", "Tokens a second", *costs, "All")
            for _ in range(options.rounds):
                measure(server.pid, port, options)


if __name__ == "__main__":
    main()
