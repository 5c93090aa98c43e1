"""Requests in flight: their token events become deltas, and the deltas add up to their outputs."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any

import numpy as np
from attrs import evolve
from numpy.typing import NDArray

from xllm.engine.client import EngineClient, Handle, Sink
from xllm.engine.messages import Request, Score, TokenEvent
from xllm.errors import GenerationError
from xllm.frontend.inbox import Inbox
from xllm.frontend.text.reply import Markup, ReplyText
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.outputs import CompletionOutput, Delta, Logprobs, RequestOutput

TIME_SLICE = 0.002
"""The seconds for which a batch may keep the event loop before it lets other tasks run."""

IndexedDelta = tuple[int, Delta]
"""With the index of its request in the batch."""


class RequestState:
    """One admitted request, and its output so far."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        prompt: str | None,
        markup: Markup,
        constraint: Handle[Any] | None = None,
        images: Sequence[Handle[Any]] = (),
    ) -> None:
        params = request.params
        choices = [
            CompletionOutput(index, logprobs=None if params.logprobs is None else [])
            for index in range(params.n)
        ]
        self.request = request
        self.handles: list[Handle[Any]] | None = [*images]
        """Keep what the engine holds for the request. `None` once it has been submitted."""
        if constraint:
            self.request = evolve(request, constraint_handle=constraint.number)
            self.handles.append(constraint)
        self.output = RequestOutput(request.id, prompt, request.prompt, choices)
        self.pooled: NDArray[np.float64] | None = None

        self.tokenizer = tokenizer
        self._markup = markup
        self._texts: dict[int, ReplyText] = {}
        """Of the choices that have started and not finished."""
        self._waiting: list[TokenEvent] = []

    def feed(self, event: TokenEvent) -> Iterator[Delta | None]:
        """The deltas that an event gives. Each step is short; one that gives no delta yields None.

        If the prompt's logprobs were asked for, no delta comes out before they are in `output`.
        """
        if event.error:
            raise GenerationError(event.error, event.error_field)
        if event.choices:
            del self.output.outputs[event.choices :]
        if event.choice == 0:
            self.output.num_cached_tokens = event.cached_tokens
            self.pooled = event.pooled

        if event.pooled is not None:  # there is no text to make
            delta = Delta(0, "", [], finish_reason=event.finish_reason)
            self.output.outputs[0].extend(delta)
            yield delta
            return

        if event.prompt_scores is not None:
            entries: list[Logprobs | None] = [None]
            for score in event.prompt_scores:
                entries.append(self._logprobs(score))
                yield None
            self.output.prompt_logprobs = entries

        self._waiting.append(event)
        if self.request.params.prompt_logprobs is not None and self.output.prompt_logprobs is None:
            return
        ready = self._waiting
        self._waiting = []
        for each in ready:
            if not self.output.outputs[each.choice].finish_reason:
                yield self._delta(each)

    def _delta(self, event: TokenEvent) -> Delta:
        params = self.request.params
        token_ids = [] if event.token is None else [event.token]
        delta = Delta(event.choice, "", token_ids, finish_reason=event.finish_reason)
        if params.logprobs is not None:
            delta.logprobs = [self._logprobs(event.score)] if event.score else []
        if event.token in params.stop_token_ids:
            delta.stop_reason = event.token

        text = self._texts.get(event.choice)
        if text is None:
            text = ReplyText(self.tokenizer, self.request.prompt, params, self._markup)
            self._texts[event.choice] = text
        text.fill(delta)
        if delta.finish_reason:
            del self._texts[event.choice]

        choice = self.output.outputs[event.choice]
        choice.num_reasoning_tokens += text.thinking
        choice.extend(delta)
        return delta

    def _logprobs(self, score: Score) -> Logprobs:
        tokens, logprobs = zip((score.token, score.logprob), *score.top, strict=True)
        return Logprobs(tokens, logprobs, map(self.tokenizer.token_text, tokens))


class RequestBatch:
    """Requests that are submitted together. Iterating runs them, and stopping early aborts them.

    It yields each delta with the index of its request. If one request fails, the others still run,
    and the error is raised at the end.
    """

    def __init__(self, engine: EngineClient, states: list[RequestState]) -> None:
        self.states = states
        self._engine = engine
        self._unfinished = {state.request.id: index for index, state in enumerate(states)}
        self._failure: GenerationError | None = None
        self._interrupted: Iterator[IndexedDelta | None] | None = None
        """The rest of the event at which a burst's time ran out."""

    def __iter__(self) -> Generator[IndexedDelta, None, None]:
        events: SimpleQueue[TokenEvent] = SimpleQueue()
        try:
            self._submit(events.put)
            while self._unfinished:
                yield from filter(None, self._feed(events.get()))
        finally:
            self._abort()
        self._raise_failure()

    async def __aiter__(self) -> AsyncGenerator[IndexedDelta, None]:
        async with aclosing(self.bursts()) as bursts:
            async for burst in bursts:
                for item in burst:
                    yield item

    async def bursts(self) -> AsyncGenerator[Iterator[IndexedDelta], None]:
        """Each burst has the deltas that are ready, or as many as one time slice allows.

        It must be read to its end. Other tasks run between two bursts.
        """
        inbox = Inbox()
        try:
            self._submit(inbox.put)
            while self._unfinished or self._interrupted:
                await (asyncio.sleep(0) if self._interrupted else inbox.wait())
                yield self._burst(inbox.events)
        finally:
            self._abort()
        self._raise_failure()

    def _submit(self, sink: Sink) -> None:
        if any(state.handles is None for state in self.states):
            raise RuntimeError("a request can be run only once")
        self._engine.submit([state.request for state in self.states], sink)
        for state in self.states:
            state.handles = None

    def _burst(self, events: deque[TokenEvent]) -> Iterator[IndexedDelta]:
        deadline = time.perf_counter() + TIME_SLICE
        while self._interrupted or events:
            items = self._interrupted or self._feed(events.popleft())
            self._interrupted = None
            for item in items:
                if item:
                    yield item
                if time.perf_counter() > deadline:
                    self._interrupted = items
                    return

    def _feed(self, event: TokenEvent) -> Iterator[IndexedDelta | None]:
        """As `RequestState.feed`, for the request that the event belongs to."""
        index = self._unfinished.get(event.request_id)
        if index is None:  # made before the engine heard that the text had ended
            yield None
            return
        state = self.states[index]

        try:
            for delta in state.feed(event):
                if delta and delta.finish_reason:
                    self._finish(state, delta.index, event)
                yield (index, delta) if delta else None
        except GenerationError as error:
            self._failure = self._failure or error
            del self._unfinished[event.request_id]

    def _finish(self, state: RequestState, choice: int, event: TokenEvent) -> None:
        ended_by_engine = event.finish_reason and event.choice == choice
        if not ended_by_engine:  # but by its text, as at a stop string
            self._engine.abort([state.request.id], choice)
        if state.output.finished:
            del self._unfinished[state.request.id]

    def _abort(self) -> None:
        self._interrupted = None  # it refers to this batch, and the cycle would keep every output
        if self._unfinished:
            self._engine.abort(list(self._unfinished))

    def _raise_failure(self) -> None:
        if self._failure:
            self._failure.outputs = [state.output for state in self.states]
            raise self._failure
