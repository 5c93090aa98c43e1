"""What the other users of a server see while a case runs."""

import http.client
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import psutil
from attrs import Factory, define

from hostile_inputs.client import HEADERS, Client, post

MEMORY_CAP_BYTES = 2 * 2**30
"""A server that grows by more is killed, to spare the machine."""

_STREAM = post(
    "/v1/completions",
    prompt="Once upon a time",
    max_tokens=200,
    temperature=1,
    seed=0,
    ignore_eos=True,
    logprobs=0,  # so that every token is an event
    stream=True,
)


def stream_pieces(client: Client) -> Iterator[str]:
    """The text of the seeded stream, token by token. Nothing, if the server is at its limit."""
    with closing(client.http()) as connection:
        connection.request("POST", _STREAM.path, _STREAM.content, HEADERS)
        response = connection.getresponse()
        if response.status == 429:
            return
        if response.status != 200:
            raise ConnectionError(f"the stream got status {response.status}")

        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ConnectionError(f"the stream failed: {event['error']['message']}")
                yield event["choices"][0]["text"]


@define
class Observer:
    """Streams, polls `/health` and samples memory, and keeps the worst of each."""

    client: Client
    expected_pieces: list[str]
    baseline_bytes: int
    cap_seconds: float
    """A server whose case takes longer is killed."""

    health_seconds: float = 0.0
    gap_seconds: float = 0.0
    growth_bytes: int = 0
    faults: list[str] = Factory(list)
    _streaming: threading.Event = Factory(threading.Event)
    _stop: threading.Event = Factory(threading.Event)

    @contextmanager
    def watching(self) -> Iterator[None]:
        jobs = (self._stream, self._poll_health, self._sample_memory)
        threads = [threading.Thread(target=self._repeat, args=(job,)) for job in jobs]
        time_cap = threading.Timer(self.cap_seconds, self._kill, ["ran past the cap on time"])
        for thread in (*threads, time_cap):
            thread.start()
        try:
            self._streaming.wait()
            yield
        finally:
            self._stop.set()
            for thread in threads:
                thread.join()
            time_cap.cancel()

    def _repeat(self, job: Callable[[], None]) -> None:
        try:
            while not self._stop.wait(0.05):
                job()
        except (OSError, http.client.HTTPException, psutil.Error) as error:
            self.faults.append(f"{job.__name__.strip('_')}: {error!r}")
            self._streaming.set()

    def _stream(self) -> None:
        pieces = []
        previous = None
        for piece in stream_pieces(self.client):
            now = time.monotonic()
            self.gap_seconds = max(self.gap_seconds, now - (previous or now))
            previous = now
            pieces.append(piece)
            self._streaming.set()
            if self._stop.is_set():
                break

        was_left_early = self._stop.is_set() or not pieces
        expected = self.expected_pieces[: len(pieces)] if was_left_early else self.expected_pieces
        if pieces != expected:
            self.faults.append("the stream's text changed")

    def _poll_health(self) -> None:
        started = time.monotonic()
        status, _ = self.client.get("/health")
        self.health_seconds = max(self.health_seconds, time.monotonic() - started)
        if status != 200:
            raise ConnectionError(f"/health got status {status}")

    def _sample_memory(self) -> None:
        growth = self.client.server.resident_bytes() - self.baseline_bytes
        self.growth_bytes = max(self.growth_bytes, growth)
        if growth > MEMORY_CAP_BYTES:
            self._kill("grew past the cap on memory")

    def _kill(self, reason: str) -> None:
        self.faults.append(reason)
        psutil.Process(self.client.server.pid).kill()
