"""Where requests wait for the vision tower, and for room for their images' features."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from attrs import evolve

from xllm.client.image_encoder import HeldImage, ImageEncoder
from xllm.console import log
from xllm.engine.encoder_jobs import EncoderJob, Pieces, urgency
from xllm.engine.loop import EngineLoop
from xllm.engine.messages import EncodedImage, Request, TokenEvent
from xllm.engine.protocol import StepEvents
from xllm.errors import describe


class _Waiting(NamedTuple):
    request: Request
    job: EncoderJob[None]


class ImageQueue:
    """Keeps account of the requests with images, and has their images encoded. Thread-safe.

    One goes on when the encoder has room, or when no other has gone on that could make room.
    """

    def __init__(self, encoder: ImageEncoder, loop: EngineLoop) -> None:
        self.encoder = encoder
        self._loop = loop
        self._lock = threading.RLock()
        self._waiting: dict[str, _Waiting] = {}
        self._under_way: dict[str, list[HeldImage]] = {}
        """The images of the requests that are in the vision tower or in the engine."""

    @property
    def num_sequences(self) -> int:
        with self._lock:
            return sum(waiting.request.params.n for waiting in self._waiting.values())

    def add(self, request: Request, images: list[HeldImage], index_in_call: int) -> Request | None:
        """The request with its features, or `None` if it waits."""
        slots = zip(request.image_slots, images, strict=True)
        missing_tokens = sum(len(slot.rows) for slot, image in slots if not image.is_encoded)
        with self._lock:
            if not missing_tokens:
                self._under_way[request.id] = images
                return self._with_features(request, images)

            job = EncoderJob(
                pieces=self._encode(request, images),
                size=missing_tokens,
                urgency=urgency(request.params),
                on_done=lambda _: self._start(request, images),
                on_error=partial(self._fail, request),
                may_start=lambda: not self._under_way or self.encoder.has_room,
            )
            self._waiting[request.id] = _Waiting(request, job)
            self._loop.encoder_jobs.add(job, index_in_call)
            return None

    def forget(self, request_ids: Iterable[str]) -> None:
        """These have finished, or have been aborted."""
        with self._lock:
            for request_id in request_ids:
                self._under_way.pop(request_id, None)
                if waiting := self._waiting.pop(request_id, None):
                    self._loop.encoder_jobs.cancel(waiting.job)

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._under_way.clear()

    def _encode(self, request: Request, images: list[HeldImage]) -> Pieces[None]:
        with self._lock:
            if request.id not in self._waiting:
                return
            self._under_way[request.id] = images
        for image in images:
            yield from self.encoder.encode(image)

    def _start(self, request: Request, images: list[HeldImage]) -> None:
        with self._lock:
            if self._waiting.pop(request.id, None):
                self._loop.add([self._with_features(request, images)])

    def _fail(self, request: Request, error: Exception) -> None:
        log.error("an image could not be encoded", exc_info=error)
        event = TokenEvent(request.id, 0, error=f"the vision tower failed: {describe(error)}")
        self._loop.on_report(StepEvents([event], [request.id]))

    def _with_features(self, request: Request, images: list[HeldImage]) -> Request:
        encoded = (
            EncodedImage(image.key.digest, slot.rows, image.features, self.encoder.is_bidirectional)
            for slot, image in zip(request.image_slots, images, strict=True)
        )
        return evolve(request, images=tuple(encoded))
