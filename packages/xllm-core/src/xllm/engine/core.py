"""One step after another: schedule, execute, and turn the results into events."""

from xllm.engine.request import Request, Score, TokenEvent
from xllm.engine.scheduler import Scheduler
from xllm.engine.sequence import Sequence
from xllm.engine.step import Executor, build_sampling, build_step
from xllm.errors import GenerationError

_NOT_FINITE = "the model's logits are not finite, or every token is ruled out; float16 may have overflowed"


class Engine:
    """Not thread-safe: `EngineLoop` gives it a thread of its own."""

    def __init__(self, scheduler: Scheduler, executor: Executor, *, overlap: bool = False) -> None:
        self.scheduler, self._executor, self._overlap = scheduler, executor, overlap
        self._owners: list[Sequence] | None = None  # of the rows that are being sampled
        self.requests: dict[str, dict[int, Sequence]] = {}
        """The unfinished choices of each unfinished request."""

    def add(self, request: Request) -> None:
        choices = self.requests[request.id] = {i: Sequence(request, i) for i in range(request.params.n)}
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
        if chunks := self.scheduler.schedule():
            self._executor.forward(build_step(chunks, self.scheduler.policy.page_size))
        events = self._retire()
        if chunks:
            samplings, self._owners = build_sampling(chunks)
            self._executor.sample(samplings)
        return events if self._overlap else self._retire()

    def _retire(self) -> list[TokenEvent]:
        if self._owners is None:
            return []
        owners, self._owners, events = self._owners, None, []
        for sequence, token, score in zip(owners, *self._executor.collect(), strict=True):
            request, scored = sequence.request, sequence.prompt_scores
            if sequence.finished:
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

    def _commit(self, sequence: Sequence, token: int, score: Score | None) -> TokenEvent:
        request = sequence.request
        event = TokenEvent(request.id, sequence.choice, cached_tokens=sequence.cached)
        event.prompt_scores, sequence.prompt_scores = sequence.prompt_scores, None
        sequence.tokens[-1], sequence.in_flight = token, None
        if request.max_tokens:
            event.token, event.score = token, score
        if event.token in request.stop_tokens:
            event.finish_reason = "stop"
        elif sequence.generated >= request.max_tokens:
            event.finish_reason = "length"
        if event.finish_reason:
            self.abort(request.id, sequence.choice)
        else:
            sequence.sampling.accept(token)
        return event
