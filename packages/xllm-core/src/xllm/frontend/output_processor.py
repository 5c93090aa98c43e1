"""Requests in flight: their token events become deltas, and the deltas add up to their outputs."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from xllm.engine.loop import EngineLoop
from xllm.engine.mailbox import sink_into
from xllm.engine.messages import Request, Score, TokenEvent
from xllm.errors import GenerationError
from xllm.frontend.text.reply import Markup, ReplyText
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.outputs import CompletionOutput, Delta, Logprob, Logprobs, RequestOutput


class RequestState:
    """One admitted request."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, prompt: str | None, markup: Markup
    ) -> None:
        self.request, self._tokenizer, self._markup, params = (
            request,
            tokenizer,
            markup,
            request.params,
        )
        choices = [
            CompletionOutput(i, logprobs=None if params.logprobs is None else [])
            for i in range(params.n)
        ]
        self.output = RequestOutput(request.id, prompt, request.prompt, choices)
        self._texts: dict[int, ReplyText] = {}
        self._early: list[TokenEvent] = []
        self.pooled: NDArray[np.float64] | None = None

    def feed(self, event: TokenEvent) -> list[Delta]:
        """No delta comes out before the prompt's logprobs, if they were asked for, are in `output`."""
        if event.error:
            raise GenerationError(event.error)
        if event.choice == 0:
            self.output.num_cached_tokens, self.pooled = event.cached_tokens, event.pooled
        if event.prompt_scores is not None:
            self.output.prompt_logprobs = [None, *map(self._logprobs, event.prompt_scores)]
        self._early.append(event)
        if self.request.params.prompt_logprobs is not None and self.output.prompt_logprobs is None:
            return []
        events, self._early = self._early, []
        return [
            self._delta(each)
            for each in events
            if not self.output.outputs[each.choice].finish_reason
        ]

    def _delta(self, event: TokenEvent) -> Delta:
        params, choice = self.request.params, self.output.outputs[event.choice]
        delta = Delta(
            event.choice,
            "",
            [] if event.token is None else [event.token],
            None,
            event.finish_reason,
        )
        if params.logprobs is not None:
            delta.logprobs = [self._logprobs(event.score)] if event.score else []
        if event.token in params.stop_token_ids:
            delta.stop_reason = event.token
        if event.choice not in self._texts:
            self._texts[event.choice] = ReplyText(
                self._tokenizer, self.request.prompt, params, self._markup
            )
        text = self._texts[event.choice]
        text.fill(delta)
        choice.num_reasoning_tokens += text.thinking
        choice.extend(delta)
        return delta

    def _logprobs(self, score: Score) -> Logprobs:
        text = self._tokenizer.token_text
        top = {
            token: Logprob(logprob, rank, text(token))
            for rank, (token, logprob) in enumerate(score.top, 1)
        }
        return {score.token: Logprob(score.logprob, None, text(score.token))} | top


class RequestBatch:
    """Generations that are submitted together. Iterating runs them, and stopping early aborts them.

    It yields each delta with the place of its generation in the batch.
    """

    def __init__(self, loop: EngineLoop, states: list[RequestState]) -> None:
        self._loop, self.states = loop, states
        self._unfinished = {state.request.id: place for place, state in enumerate(states)}

    def __iter__(self) -> Generator[tuple[int, Delta], None, None]:
        """If one generation fails, the others still run, and the error is raised at the end."""
        events: SimpleQueue[TokenEvent] = SimpleQueue()
        failure = None
        try:
            self._loop.submit([state.request for state in self.states], events.put)
            while self._unfinished:
                try:
                    yield from self._feed(event := events.get())
                except GenerationError as error:
                    failure = failure or error
                    del self._unfinished[event.request_id]
        finally:
            self._abort()
        if failure:
            failure.outputs = [state.output for state in self.states]
            raise failure

    async def __aiter__(self) -> AsyncGenerator[tuple[int, Delta], None]:
        events: asyncio.Queue[TokenEvent] = asyncio.Queue()
        try:
            self._loop.submit([state.request for state in self.states], sink_into(events))
            while self._unfinished:
                for item in self._feed(await events.get()):
                    yield item
        finally:
            self._abort()

    def _feed(self, event: TokenEvent) -> list[tuple[int, Delta]]:
        place = self._unfinished.get(event.request_id)
        if place is None:  # made before the engine heard of a stop string
            return []
        state = self.states[place]
        deltas = state.feed(event)
        for delta in deltas:
            if isinstance(delta.stop_reason, str):
                self._loop.abort(event.request_id, delta.index)
        if any(delta.finish_reason for delta in deltas) and state.output.finished:
            del self._unfinished[event.request_id]
        return [(place, delta) for delta in deltas]

    def _abort(self) -> None:
        for request_id in self._unfinished:
            self._loop.abort(request_id)
