"""Limits on connections: how many, how slow, and how large a request's head may be.

They apply before the API key is checked, so they bound what a client without it can hold.
"""

import asyncio
import resource
from collections import OrderedDict, deque
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from xllm.console import log
from xllm.server.bodies import SMALL_BODY_BYTES
from xllm.server.errors import ApiError, to_json
from xllm.server.refusals import log_refusal

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 256
MAX_PIPELINED_REQUESTS = 32
MAX_SPARE_CONNECTIONS = 4096
"""Connections beyond one for each concurrent request."""
MAX_DISCARDED_BYTES = 256 * 2**20
"""Of a body that was answered unread. Most clients read no reply until they have sent it all."""

IDLE_SECONDS = 75.0
"""Longer than clients and load balancers keep an idle connection."""
HEAD_SECONDS = 20.0
BODY_SECONDS = 30.0
"""How far a body may fall behind `MIN_BODY_BYTES_PER_SECOND`."""
MIN_BODY_BYTES_PER_SECOND = 8 * 2**10
STALL_SECONDS = 60.0
"""A client that takes none of its reply for this long counts as gone."""

FLOOD_EVICTIONS = 100
"""More in one second are a flood, in which each connection gets less time, or new ones would wait.

Evictions then have no reply and no log line of their own, and a head has a lower limit.
"""
FLOOD_HEAD_BYTES = 8 * 2**10

_SLICE_BYTES = 4096
"""The parser is fed this much at a time, with the limits checked in between."""


class ConnectionLimit:
    """The most connections that a server keeps, and the order in which they make room."""

    def __init__(self, max_concurrent_requests: int) -> None:
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.maximum = open_files * 3 // 4  # the rest is for the engine and for fetching images
        if max_concurrent_requests:
            self.maximum = min(self.maximum, max_concurrent_requests + MAX_SPARE_CONNECTIONS)
        self.waiting: OrderedDict[LimitedProtocol, None] = OrderedDict()
        """The connections that wait for their client, the longest wait first."""
        self._evictions = 0
        """Of begun requests, in this second."""

    @property
    def is_flooded(self) -> bool:
        return self._evictions > FLOOD_EVICTIONS

    def count_eviction(self) -> None:
        if not self._evictions:
            asyncio.get_running_loop().call_later(1, self._end_second)
        self._evictions += 1

    def _end_second(self) -> None:
        if self.is_flooded:
            log.warning("connections dropped", count=self._evictions, limit=self.maximum)
        self._evictions = 0


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP connection, with a deadline whenever it is the client's turn."""

    def __init__(self, limit: ConnectionLimit, **options: Any) -> None:
        super().__init__(**options)
        self._limit = limit
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._held_body: bytearray | None = None
        """Of a request that is not started until its small body is whole."""
        self._head_bytes = 0
        self._discarded_bytes = 0
        self._deadline = 0.0
        self._awaited_part: str | None = None
        self._read_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_waiting(IDLE_SECONDS)
        if len(self.connections) > self._limit.maximum:
            longest_waiting = next(iter(self._limit.waiting))
            longest_waiting._evict(is_new=longest_waiting is self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._cancel_stall_timer()
        for cycle in self._unanswered:  # uvicorn tells only the last of several pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            if self.transport.is_closing():
                return
            piece = data[start : start + _SLICE_BYTES]
            self._head_bytes += len(piece)
            super().data_received(piece)
            self._check_sizes()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if not self._unanswered:
            self._start_waiting(HEAD_SECONDS, "head")

    def on_headers_complete(self) -> None:
        self._check_header_count()
        if self.transport.is_closing():
            return
        self._head_bytes = 0
        self._discarded_bytes = 0
        if not self._unanswered:
            self._start_waiting(BODY_SECONDS, "body")

        if self._is_small_post():
            self._held_body = bytearray()
        else:
            self._start_request()

    def on_body(self, body: bytes) -> None:
        if self.transport.is_closing():
            return
        self._head_bytes = 0  # what follows may be trailers, which are limited as a head is
        if self._held_body is not None:
            self._held_body += body
        elif self.cycle.response_complete:
            self._discarded_bytes += _SLICE_BYTES  # a tiny chunk takes as long as a whole slice
        else:
            super().on_body(body)

        if self._awaited_part == "body":
            earned = len(body) / MIN_BODY_BYTES_PER_SECOND
            self._deadline = min(self._deadline + earned, self.loop.time() + BODY_SECONDS)
            self._limit.waiting.move_to_end(self)

    def on_message_complete(self) -> None:
        if self.transport.is_closing():
            return
        self._start_held_request()
        super().on_message_complete()
        self._head_bytes = 0
        if self._unanswered:
            self._stop_waiting()

    def shutdown(self) -> None:
        self._start_held_request()  # so that the drain waits for it
        super().shutdown()

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        if not self._unanswered:
            self._start_waiting(IDLE_SECONDS)
        elif self._unanswered[0].more_body:
            self._start_waiting(BODY_SECONDS, "body")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = self.loop.call_later(STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_stall_timer()

    def _is_small_post(self) -> bool:
        """Such a request costs much less to hold here, and to drop, than in the application."""
        if self._unanswered or self.expect_100_continue or self.parser.get_method() != b"POST":
            return False
        length = int(dict(self.headers).get(b"content-length", 0))
        return 0 < length <= SMALL_BODY_BYTES

    def _start_request(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def _start_held_request(self) -> None:
        body = self._held_body
        self._held_body = None
        if body is not None:
            self._start_request()
            super().on_body(bytes(body))

    def _check_sizes(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(431, f"the headers are larger than the limit of {MAX_HEAD_BYTES} bytes")
        elif self._head_bytes > FLOOD_HEAD_BYTES and self._limit.is_flooded:
            self._evict(is_new=False)
        elif len(self._unanswered) > MAX_PIPELINED_REQUESTS:
            self._refuse(429, f"more than {MAX_PIPELINED_REQUESTS} requests are pipelined")
        elif self._discarded_bytes > MAX_DISCARDED_BYTES:
            self.transport.abort()
        else:
            self._check_header_count()

    def _check_header_count(self) -> None:
        if len(self.headers or ()) > MAX_HEADERS:
            self._refuse(431, f"there are more headers than the limit of {MAX_HEADERS}")

    def _start_waiting(self, seconds: float, awaited_part: str | None = None) -> None:
        """It is the client's turn. `awaited_part` is the part of a request that it has begun."""
        self._stop_waiting()
        self._limit.waiting[self] = None
        self._awaited_part = awaited_part
        self._deadline = self.loop.time() + seconds
        self._read_timer = self.loop.call_later(seconds, self._check_deadline)

    def _stop_waiting(self) -> None:
        self._limit.waiting.pop(self, None)
        self._awaited_part = None
        if self._read_timer:
            self._read_timer.cancel()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()

    def _check_deadline(self) -> None:
        seconds_left = self._deadline - self.loop.time()
        if seconds_left > 0:
            self._read_timer = self.loop.call_later(seconds_left, self._check_deadline)
        elif self._awaited_part:
            self._refuse(408, f"the request's {self._awaited_part} arrives too slowly")
        else:
            self.transport.abort()

    def _evict(self, *, is_new: bool) -> None:
        """An idle connection is closed without a word, as it would be at its deadline."""
        limit = self._limit
        if is_new or self._awaited_part:
            limit.count_eviction()
            if not limit.is_flooded:
                self._refuse(429, f"the server is at its limit of {limit.maximum} connections")
        self._stop_waiting()
        self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        """Answer with an error, unless that would land inside another reply, and hang up."""
        if not self.transport.is_closing():
            error = ApiError(status, message)
            url = self.url.decode("latin-1") if self.scope else ""
            path, _, _ = url.partition("?")
            log_refusal(path, error)
            if not any(cycle.response_started for cycle in self._unanswered):
                self.transport.write(_raw_response(error, path))
        self.transport.abort()


def _raw_response(error: ApiError, path: str) -> bytes:
    body = to_json(error.body(path))
    lines = [
        f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}",
        "content-type: application/json",
        f"content-length: {len(body)}",
        "connection: close",
        "",
        body,
    ]
    return "\r\n".join(lines).encode()
