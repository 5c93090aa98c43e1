"""Where requests wait for their audio to be encoded, and for room for the result."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np
from attrs import Factory, define, evolve, field

from xllm.backend import ceil_div
from xllm.checkpoint.speech import SpeechTokens
from xllm.console import log
from xllm.engine.cache.pages import PagePool
from xllm.engine.encoder_jobs import EncoderJob, Pieces, urgency
from xllm.engine.loop import EngineLoop
from xllm.engine.messages import AudioWindow, CrossPages, Request, TokenEvent
from xllm.engine.protocol import StepEvents
from xllm.errors import GenerationError, describe
from xllm.frontend.speech.rules import TranscriptRules
from xllm.worker.speech import AudioEncoder

_MOST_WINDOWS_IN_BATCH = 32


def windows_in_batch(slots: int) -> int:
    """The most that are encoded and then decoded together. They leave room for another caller's."""
    return min(ceil_div(slots, 2), _MOST_WINDOWS_IN_BATCH)


@define(eq=False)
class _Batch:
    """Requests that start together, once all their windows are encoded."""

    requests: dict[str, Request]
    """Those that are unfinished."""
    windows: list[AudioWindow]
    slots: dict[bytes, int] = Factory(dict)
    """By the id of each window, once there is room for all."""
    is_waiting: bool = True
    job: EncoderJob[None] = field(init=False)


class AudioQueue:
    """Gives each window of audio a slot of the cross-attention's pages, and has it encoded there.

    Its state belongs to the stepping thread. Only `add` and `num_sequences` are for any other.
    """

    def __init__(
        self, encoder: AudioEncoder, pool: PagePool, tokens: SpeechTokens, loop: EngineLoop
    ) -> None:
        """The pool's pages are slots."""
        self.pool = pool
        self._encoder = encoder
        self._loop = loop
        self._rules = {
            "text": TranscriptRules(tokens, with_timestamps=False),
            "timestamps": TranscriptRules(tokens, with_timestamps=True),
        }
        self._batches: dict[str, _Batch] = {}
        """By the id of each unfinished request."""

    @property
    def num_sequences(self) -> int:
        """Those that wait."""
        return sum(batch.is_waiting for batch in list(self._batches.values()))

    def add(self, requests: list[Request]) -> None:
        self._loop.call_soon(partial(self._add, requests))

    def forget(self, request_ids: Iterable[str]) -> None:
        """These have finished, or have been aborted."""
        for request_id in request_ids:
            if batch := self._batches.pop(request_id, None):
                del batch.requests[request_id]
                if not batch.requests:
                    self._end(batch)

    def _add(self, requests: list[Request]) -> None:
        by_window = defaultdict(list)
        for request in requests:
            by_window[_window(request).id].append(request)

        of_each_window = list(by_window.values())
        most = windows_in_batch(self.pool.size)
        for index, first in enumerate(range(0, len(of_each_window), most)):
            self._add_batch(of_each_window[first : first + most], index)

    def _add_batch(self, of_each_window: list[list[Request]], index_in_call: int) -> None:
        requests = {request.id: request for shared in of_each_window for request in shared}
        batch = _Batch(requests, [_window(shared[0]) for shared in of_each_window])
        batch.job = EncoderJob(
            pieces=self._encode(batch),
            size=len(batch.windows),
            urgency=urgency(of_each_window[0][0].params),
            on_done=lambda _: self._start(batch),
            on_error=partial(self._fail, batch),
            may_start=partial(self._reserve, batch),
        )
        self._batches |= dict.fromkeys(requests, batch)
        self._loop.encoder_jobs.add(batch.job, index_in_call)

    def _reserve(self, batch: _Batch) -> bool:
        """Take a slot for each window. False if it must wait for another batch to free some."""
        pool = self.pool
        count = len(batch.windows)
        if pool.should_grow(count):
            pool.grow(count, unwritten=0)
        if count > pool.free:
            return not pool.holders

        for window in sorted(batch.windows, key=lambda window: not pool.is_cached(window.id)):
            is_kept = pool.is_cached(window.id)
            batch.slots[window.id] = pool.share(window.id) if is_kept else pool.allocate()
        return True

    def _encode(self, batch: _Batch) -> Pieces[None]:
        if not batch.slots:
            raise GenerationError("the machine has too little free memory")
        for window in batch.windows:
            if not self.pool.is_cached(window.id):
                slot = batch.slots[window.id]
                yield from self._encoder.encode(window.frames, self._pages(slot))
                self.pool.publish(slot, window.id)

    def _start(self, batch: _Batch) -> None:
        batch.is_waiting = False
        self._loop.engine.add(*(self._resolved(each, batch) for each in batch.requests.values()))

    def _resolved(self, request: Request, batch: _Batch) -> Request:
        """Its window's id is its salt: the same tokens have other keys beside other audio."""
        window = _window(request)
        return evolve(
            request,
            params=evolve(request.params, cache_salt=window.id.hex()),
            constraint=self._rules[window.rules] if window.rules else None,
            cross_pages=self._pages(batch.slots[window.id]),
        )

    def _fail(self, batch: _Batch, error: Exception) -> None:
        log.error("audio could not be encoded", exc_info=error)
        reason = f"the audio encoder failed: {describe(error)}"
        events = [TokenEvent(request_id, 0, error=reason) for request_id in batch.requests]
        self._loop.on_report(StepEvents(events, list(batch.requests)))

    def _end(self, batch: _Batch) -> None:
        self._loop.encoder_jobs.cancel(batch.job)
        del batch.job  # which refers to the batch, and so would keep its audio in a cycle
        self.pool.release(batch.slots.values())
        for window in batch.windows:
            if not window.is_needed_again:
                self.pool.forget(window.id)

    def _pages(self, slot: int) -> CrossPages:
        cache = self._encoder.decoder.model.cache
        first = 1 + (slot - 1) * cache.cross_pages
        pages = np.arange(first, first + cache.cross_pages, dtype=np.int32)
        return CrossPages(pages, self._encoder.encoder.rows)


def _window(request: Request) -> AudioWindow:
    assert request.audio, "a speech model's requests have audio"
    return request.audio
