"""One step after another: schedule, execute, and turn the results into events."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from xllm.engine.messages import Request, Score, TokenEvent
from xllm.engine.scheduler import Scheduler
from xllm.engine.sequence import Sequence
from xllm.engine.speculation.speculator import Speculator
from xllm.engine.step import Executor, SamplePlan, build_sample_plan, build_step
from xllm.errors import GenerationError

_NOT_FINITE = (
    "the model's output is not finite, or every token is ruled out; float16 may have overflowed"
)


class Engine:
    """Not thread-safe: `EngineLoop` gives it a thread of its own."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        *,
        overlap: bool = False,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler, self._executor, self._overlap, self._speculator = (
            scheduler,
            executor,
            overlap,
            speculator,
        )
        self._in_flight: SamplePlan | None = None  # of the step in flight
        self.requests: dict[str, dict[int, Sequence]] = {}
        """The unfinished choices of each unfinished request."""

    def add(self, request: Request) -> None:
        choices = self.requests[request.id] = {
            i: Sequence(request, i) for i in range(request.params.n)
        }
        for sequence in choices.values():
            self.scheduler.add(sequence)

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """Drop one choice or all of them. What has finished already is left alone."""
        choices = self.requests.get(request_id, {})
        for index in list(choices) if choice is None else [choice]:
            if sequence := choices.pop(index, None):
                self.scheduler.remove(sequence)
        if not choices:
            self.requests.pop(request_id, None)

    def step(self) -> list[TokenEvent]:
        """With overlap, the events are those of the step before, which are gathered while this one runs.

        Sampling is queued only after that, so penalties and grammars always see the latest token.
        """
        chunks, speculator = self.scheduler.schedule(), self._speculator
        if not chunks:
            return self._retire()
        if speculator:
            chunks = speculator.extend(chunks, may_guess=self._in_flight is None)
        self._executor.forward(build_step(chunks, self.scheduler.policy.page_size))
        events = self._retire()
        self._in_flight = build_sample_plan(chunks)
        self._executor.sample(self._in_flight.samplings, self._in_flight.pooled_rows)
        if not self._overlap or (speculator and speculator.needs_tokens(chunks)):
            events += self._retire()
        if speculator:
            speculator.settle()
        return events

    def _retire(self) -> list[TokenEvent]:
        if self._in_flight is None:
            return []
        sample_plan, self._in_flight, (tokens, scores, hidden) = (
            self._in_flight,
            None,
            self._executor.collect(),
        )
        events = [] if hidden is None else list(self._pool(sample_plan.pooled_for, hidden))
        for (sequence, guess), token, score in zip(
            sample_plan.sampled_for, tokens, scores, strict=True
        ):
            request, scored = sequence.request, sequence.prompt_scores
            if sequence.finished or (guess and not sequence.confirm(guess)):
                continue
            try:
                if token < 0:
                    raise GenerationError(_NOT_FINITE)
                if scored is not None and score and len(scored) + 1 < len(request.prompt):
                    scored.append(score)
                else:
                    events.append(self._commit(sequence, token, score))
            except GenerationError as error:
                self.abort(request.id)
                events.append(TokenEvent(request.id, sequence.choice, error=str(error)))
        return events

    def _pool(
        self, sequences: list[tuple[Sequence, int]], hidden: NDArray[np.float32]
    ) -> Iterator[TokenEvent]:
        rows = iter(hidden.astype(np.float64))
        for sequence, count in sequences:
            sequence.pooled_sum = sum(
                islice(rows, count), sequence.pooled_sum
            )  # in order, so chunks change no bit
            sequence.pooled_rows += count
            request = sequence.request
            if not sequence.finished and (
                request.pooling == "last" or sequence.pooled_rows == len(request.prompt)
            ):
                self.abort(request.id)
                pooled = sequence.pooled_sum / sequence.pooled_rows
                error = None if np.isfinite(pooled).all() else _NOT_FINITE
                yield TokenEvent(
                    request.id, 0, None, None, "stop", sequence.cached, pooled=pooled, error=error
                )

    def _commit(self, sequence: Sequence, token: int, score: Score | None) -> TokenEvent:
        request = sequence.request
        event = TokenEvent(request.id, sequence.choice, cached_tokens=sequence.cached)
        event.prompt_scores, sequence.prompt_scores = sequence.prompt_scores, None
        sequence.tokens[-1], sequence.in_flight = token, None
        if request.max_tokens:
            event.token, event.score = token, score
        if event.token in request.stop_tokens:
            event.finish_reason = "stop"
        elif len(sequence.tokens) >= sequence.longest:
            event.finish_reason = "length"
        if event.finish_reason:
            self.abort(request.id, sequence.choice)
        else:
            sequence.sampling.accept(token)
        return event
