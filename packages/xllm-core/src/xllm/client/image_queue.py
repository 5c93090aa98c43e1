"""Where requests wait for the vision tower, and for room for their images' features."""

import heapq
import itertools
import threading
from collections.abc import Iterable
from typing import NamedTuple

from attrs import evolve

from xllm.client.image_encoder import AbandonedError, HeldImage, ImageEncoder
from xllm.console import log
from xllm.engine.loop import EngineLoop
from xllm.engine.messages import EncodedImage, Request, TokenEvent
from xllm.engine.protocol import StepEvents
from xllm.errors import describe
from xllm.params import PRIORITIES


class _Waiting(NamedTuple):
    request: Request
    images: list[HeldImage]


class _Turn(NamedTuple):
    """A place in the queue. The lowest goes first."""

    offline: bool
    priority: int
    index_in_call: int
    """So that callers take turns."""
    arrival: int
    request_id: str


class ImageQueue:
    """Keeps account of the requests with images, and has their images encoded.

    One goes on when the encoder has room, or when no other is in the engine to make room.
    """

    def __init__(self, encoder: ImageEncoder, loop: EngineLoop) -> None:
        self.encoder = encoder
        self._loop = loop
        self._changed = threading.Condition()
        self._waiting: dict[str, _Waiting] = {}
        self._turns: list[_Turn] = []
        """A heap, which may still list requests that were aborted."""
        self._in_engine: dict[str, list[HeldImage]] = {}
        self._arrivals = itertools.count()
        self._closed = False
        threading.Thread(target=self._run, name="xllm-image-queue", daemon=True).start()

    @property
    def num_sequences(self) -> int:
        with self._changed:
            return sum(waiting.request.params.n for waiting in self._waiting.values())

    def add(self, request: Request, images: list[HeldImage], index_in_call: int) -> Request | None:
        """The request with its features, or `None` if it waits."""
        with self._changed:
            if all(image.is_encoded for image in images):
                return self._start(request, images)

            priority = PRIORITIES[request.params.priority]
            arrival = next(self._arrivals)
            turn = _Turn(request.params.offline, priority, index_in_call, arrival, request.id)
            heapq.heappush(self._turns, turn)
            self._waiting[request.id] = _Waiting(request, images)
            self._changed.notify()
            return None

    def forget(self, request_ids: Iterable[str]) -> None:
        """These have finished, or have been aborted."""
        with self._changed:
            for request_id in request_ids:
                self._waiting.pop(request_id, None)
                self._in_engine.pop(request_id, None)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._in_engine.clear()
            self._changed.notify()

    def _start(self, request: Request, images: list[HeldImage]) -> Request:
        self._in_engine[request.id] = images
        encoded = (
            EncodedImage(image.key.digest, slot.rows, image.features, self.encoder.is_bidirectional)
            for slot, image in zip(request.image_slots, images, strict=True)
        )
        return evolve(request, images=tuple(encoded))

    def _run(self) -> None:
        while self._encode_next():
            pass

    def _may_go_on(self) -> bool:
        return bool(self._turns) and (not self._in_engine or self.encoder.has_room)

    def _encode_next(self) -> bool:
        """False once the queue is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._may_go_on())
            if self._closed:
                return False
            waiting = self._waiting.get(heapq.heappop(self._turns).request_id)
        if waiting is None:
            return True

        request, images = waiting
        try:
            for image in images:
                self.encoder.encode(image, lambda: request.id in self._waiting)
        except AbandonedError:
            return True
        except Exception as error:
            log.exception("an image could not be encoded")
            event = TokenEvent(request.id, 0, error=f"the vision tower failed: {describe(error)}")
            self._loop.on_report(StepEvents([event], [request.id]))
            return True

        with self._changed:
            if self._waiting.pop(request.id, None):
                self._loop.add([self._start(request, images)])
        return True
