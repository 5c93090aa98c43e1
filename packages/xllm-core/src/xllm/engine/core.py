"""The engine's step: schedule, execute, and turn the results into events."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from xllm.engine.commands import Executor, Forward, InstallAdapter
from xllm.engine.messages import Candidate, Request, Score, TokenEvent
from xllm.engine.scheduler import Scheduler
from xllm.engine.sequence import DraftToken, Sequence
from xllm.engine.speculation.head import HeadProposer
from xllm.engine.speculation.speculator import Speculator
from xllm.engine.step import SamplePlan, build_sample_plan, build_step, group_by_adapter
from xllm.errors import GenerationError

_NOT_FINITE = (
    "the model's output is not finite, or every token is ruled out; float16 may have overflowed"
)


class Engine:
    """A scheduler and an executor, run step by step. Not thread-safe: see `EngineLoop`."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        *,
        overlap: bool = False,
        speculator: Speculator | None = None,
        head: HeadProposer | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.requests = scheduler.requests
        """Those that are unfinished, by id."""
        self._executor = executor
        self._overlap = overlap
        self._speculator = speculator
        self._head = head
        self._in_flight: SamplePlan | None = None
        self._has_adapters = False

    def add(self, *requests: Request) -> None:
        """Queue the requests of one call, which get one share of the engine between them."""
        self.scheduler.add(*requests)

    def install_adapter(self, slot: int, path: str) -> None:
        self._has_adapters = True
        self._executor.submit(InstallAdapter(slot, path))

    def step(self) -> list[TokenEvent]:
        """Run one step. With overlap, the events are those of the step before.

        Those are collected between this step's forward pass and its sampling, so penalties and
        grammars always see the latest token.
        """
        chunks = self.scheduler.schedule()
        if not chunks:
            return self._collect() + self._fail_out_of_memory()

        if self._has_adapters:
            group_by_adapter(chunks)
        speculator = self._speculator
        if speculator:
            chunks = speculator.extend(chunks, may_draft=self._in_flight is None)
        step = build_step(chunks, self.scheduler.policy.page_size)
        self._executor.submit(Forward(step))
        events = self._collect()

        self._in_flight = build_sample_plan(chunks)
        self._executor.submit(self._in_flight.command())
        if self._head:
            self._head.follow(step, chunks, self._in_flight.rows)
        if not self._overlap or (speculator and speculator.needs_tokens):
            events += self._collect()
        if speculator:
            speculator.settle()
        return events

    def _collect(self) -> list[TokenEvent]:
        """The events of the step in flight, if there is one."""
        plan = self._in_flight
        if plan is None:
            return []
        self._in_flight = None
        results = self._executor.collect()  # blocks until the device has sampled

        events: list[TokenEvent] = []
        if results.hidden is not None:
            events += self._pool(plan.pooled_for, results.hidden)

        samples = zip(plan.sampled_for, results.tokens, results.scores, strict=True)
        for index, (sequence, token, score) in enumerate(samples):
            if sequence.finished:
                continue
            is_next_token = sequence.in_flight == index
            if not is_next_token and sequence.prompt_scores is None:
                continue  # it follows a draft token that was rejected

            if is_next_token and sequence.is_beam:
                events += self._report_beam(sequence, score, results.candidates[index])
            elif token < 0:
                events.append(self._fail(sequence, _NOT_FINITE))
            elif is_next_token:
                events.append(self._commit(sequence, token, score, plan.drafts.get(index)))
            elif score and sequence.prompt_scores is not None:
                sequence.prompt_scores.append(score)
        return events

    def _commit(
        self, sequence: Sequence, token: int, score: Score | None, draft: DraftToken | None
    ) -> TokenEvent:
        """Put a sampled token in the place of its placeholder, where `draft` was proposed."""
        request = sequence.request
        index = sequence.in_flight or 0
        sequence.tokens[-1] = token
        sequence.in_flight = None

        event = TokenEvent(request.id, sequence.choice)
        event.cached_tokens = sequence.cached
        if sequence.prompt_scores is not None:
            event.prompt_scores = sequence.prompt_scores
            sequence.prompt_scores = None
        if request.max_tokens:
            event.token = token
            event.score = score
        if event.token in request.stop_tokens:
            event.finish_reason = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            event.finish_reason = "length"

        if event.finish_reason:
            self.scheduler.finish(request.id, sequence.choice)
        elif draft and draft.token == token:
            sequence.accept_draft(draft, next_sample=index + 1)
        else:
            try:
                sequence.sampling.accept(token)
            except GenerationError as error:
                return self._fail(sequence, str(error), error.field)
        if request.constraint:
            sequence.job.mask_seconds = sequence.sampling.mask_seconds
        return event

    def _report_beam(
        self, sequence: Sequence, score: Score | None, candidates: list[Candidate]
    ) -> list[TokenEvent]:
        """Let a beam rest. The last of its round starts the next round, or ends the search."""
        choices = self.requests.get(sequence.request.id)
        if choices is None or choices.search is None:  # it gave way, and then the request ended
            return []
        if any(math.isnan(candidate.edited) for candidate in candidates):
            return [self._fail(sequence, _NOT_FINITE)]

        search = choices.search
        sequence.tokens.pop()
        sequence.in_flight = None
        if sequence.request.constraint:
            sequence.job.mask_seconds = sequence.sampling.mask_seconds
        if not search.report(sequence, score, candidates):
            return []

        try:
            branches = search.end_round()
        except GenerationError as error:
            return [self._fail(sequence, str(error), error.field)]
        if not branches:
            self.scheduler.finish(sequence.request.id)
            return search.events() or [self._fail(sequence, _NOT_FINITE)]

        sequences = self.scheduler.branch(choices, branches)
        search.beams = dict(zip(sequences, (each.beam for each in branches), strict=True))
        return []

    def _pool(
        self, sequences: list[tuple[Sequence, int]], hidden: NDArray[np.float32]
    ) -> Iterator[TokenEvent]:
        """Add up the hidden states of embedding requests, and finish those that are complete."""
        rows = iter(hidden.astype(np.float64))
        for sequence, count in sequences:
            # Row by row, so that chunking changes no bit.
            sequence.pooled_sum = sum(islice(rows, count), sequence.pooled_sum)
            sequence.pooled_rows += count

            request = sequence.request
            is_complete = request.pooling == "last" or sequence.first_needed == len(request.prompt)
            if sequence.finished or not is_complete:
                continue
            pooled = sequence.pooled_sum / sequence.pooled_rows
            if not np.isfinite(pooled).all():
                yield self._fail(sequence, _NOT_FINITE)
                continue
            yield TokenEvent(
                request.id, 0, finish_reason="stop", cached_tokens=sequence.cached, pooled=pooled
            )
            self.scheduler.finish(request.id)

    def _fail_out_of_memory(self) -> list[TokenEvent]:
        events = []
        while self.scheduler.out_of_memory:
            sequence = self.scheduler.out_of_memory.pop()
            if not sequence.finished:
                reason = (
                    f"the machine has too little free memory for the KV cache of "
                    f"{sequence.committed} tokens; other programs have taken it since start-up"
                )
                events.append(self._fail(sequence, reason))
        return events

    def _fail(self, sequence: Sequence, reason: str, field: str | None = None) -> TokenEvent:
        """End the whole request of a sequence with an error."""
        self.scheduler.finish(sequence.request.id)
        return TokenEvent(sequence.request.id, sequence.choice, error=reason, error_field=field)
