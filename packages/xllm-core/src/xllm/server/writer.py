"""The sending side of one request: a whole reply or a stream of events."""

import time
from collections.abc import Mapping, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Send

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ResponseWriter:
    """Sends a response in parts, and knows how far it has got."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False
        self.streaming = False
        """Whether an event stream is open."""
        self._last_write = 0.0
        self._queued: list[str] = []

    async def send_response(self, response: Response) -> None:
        await self._start(response.status_code, response.headers)
        await self._write(bytes(response.body), more=False)

    async def send_json(self, chunks: Sequence[bytes], headers: Mapping[str, str]) -> None:
        length = sum(map(len, chunks))
        await self._start(
            200, {**headers, "content-type": "application/json", "content-length": str(length)}
        )
        for number, chunk in enumerate(chunks, 1):
            await self._write(chunk, more=number < len(chunks))

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        await self._start(200, {**_STREAM_HEADERS, **headers})
        self._last_write = time.monotonic()
        self.streaming = True

    def queue_events(self, frames: str) -> None:
        """They go out with the next write, so a client that lags gets many at once."""
        self._queued.append(frames)

    async def flush(self) -> None:
        if frames := self._take_queued():
            self._last_write = time.monotonic()
            await self._write(frames, more=True)

    async def send_events(self, frames: str) -> None:
        self.queue_events(frames)
        await self.flush()

    async def end_stream(self, frames: str) -> None:
        self.streaming = False
        self.queue_events(frames)
        await self._write(self._take_queued(), more=False)

    @property
    def silent_seconds(self) -> float:
        """How long an open stream has sent nothing."""
        return time.monotonic() - self._last_write if self.streaming else 0.0

    def _take_queued(self) -> bytes:
        frames = "".join(self._queued)
        self._queued.clear()
        return frames.encode()

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.started = True
        raw = Headers(headers).raw
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, data: bytes, *, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
