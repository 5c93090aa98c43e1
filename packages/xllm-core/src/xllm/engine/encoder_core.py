"""The step of an engine whose model is a text encoder: whole texts in, a vector for each out."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from xllm.engine.messages import Request, TokenEvent
from xllm.engine.scheduler import Scheduler

Encode = Callable[[list[Request]], NDArray[np.float32]]
"""Runs requests as one packed batch, and gives a row for each."""

_NOT_FINITE = "the model's output is not finite; float16 may have overflowed"


class EncoderEngine:
    """As `Engine`, with a scheduler that has no cache and never splits a prompt."""

    def __init__(self, scheduler: Scheduler, encode: Encode) -> None:
        self.scheduler = scheduler
        self.requests = scheduler.requests
        """Those that are unfinished, by id."""
        self._encode = encode

    def add(self, *requests: Request) -> None:
        """Queue the requests of one call, which get one share of the engine between them."""
        self.scheduler.add(*requests)

    def step(self) -> list[TokenEvent]:
        """Run one step, which finishes every request in it."""
        requests = [chunk.sequence.request for chunk in self.scheduler.schedule()]
        if not requests:
            return []
        vectors = self._encode(requests).astype(np.float64)

        events = []
        for request, vector in zip(requests, vectors, strict=True):
            self.scheduler.finish(request.id)
            if np.isfinite(vector).all():
                events.append(TokenEvent(request.id, 0, finish_reason="stop", pooled=vector))
            else:
                events.append(TokenEvent(request.id, 0, error=_NOT_FINITE))
        return events
