"""The sources of draft tokens: prompt lookup, and a draft model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from attrs import field, frozen

from xllm.engine.cache.tables import page_tables, state_tables
from xllm.engine.commands import Draft, DraftSequence, Executor, Forward
from xllm.engine.sampling import sample_batch
from xllm.engine.scheduler import Chunk, Policy
from xllm.engine.sequence import Sequence
from xllm.engine.speculation.confidence import Confidence, EarlyStop
from xllm.engine.speculation.lookup import find_repeat
from xllm.engine.step import build_step

MAX_HINTS = 2
"""The tokens from prompt lookup that a draft model itself verifies in one round."""

_UNLIMITED = 64

# A draft model with its own cache reads so many tokens for each one left to generate, plus a few.
_BACKLOG_PER_TOKEN = 4
_FREE_BACKLOG = 64


class Offer(NamedTuple):
    """What a proposer can draft for one sequence."""

    tokens: int
    """At most so many."""
    chance: float
    """The expected acceptance rate. The real one is measured for each value of this."""
    source: int = 0
    """For prompt lookup: the index of the first token to copy."""
    stops_early: bool = False
    """Whether the proposer can tell how likely its own tokens are, and so heeds `least_chance`."""
    least_chance: float = 0.0
    """Set by the speculator: drafting pays while all tokens so far are so likely to be accepted."""


class Cost(NamedTuple):
    """Of drafting one token, as shares of a step of the model. Measurements correct it."""

    reading: float
    arithmetic: float


class Proposer(Protocol):
    """A source of draft tokens."""

    @property
    def cost(self) -> Cost: ...

    def offer(self, sequence: Sequence) -> Offer | None:
        """This must be cheap."""

    def propose(self, offers: dict[Sequence, Offer]) -> None:
        """Fulfil offers, which may have been cut, by `Sequence.add_draft`. The pages are there."""

    def settle(self, sequence: Sequence, accepted: int) -> None:
        """Follows for each sequence of `propose`, once its draft tokens have been verified."""


_LOOKUP_OFFERS = {
    1: Offer(1, 0.15),
    2: Offer(2, 0.3),
    3: Offer(3, 0.45),
    5: Offer(5, 0.6),
    8: Offer(_UNLIMITED, 0.8),
}
"""By the length of the repeat."""


class PromptLookup:
    """Drafts what followed the last few tokens when they came up before (n-gram speculation)."""

    cost = Cost(0.005, 0.005)

    def offer(self, sequence: Sequence) -> Offer | None:
        repeat = find_repeat(sequence.tokens[: sequence.committed])
        if repeat is None:
            return None
        return _LOOKUP_OFFERS[repeat.length]._replace(source=repeat.end)

    def propose(self, offers: dict[Sequence, Offer]) -> None:
        for sequence, offer in offers.items():
            # One by one, since the copy may run on into the draft tokens themselves.
            for index in range(offer.source, offer.source + offer.tokens):
                if not sequence.add_draft(sequence.tokens[index]):
                    break

    def settle(self, sequence: Sequence, accepted: int) -> None:
        """It learns nothing."""


@frozen(kw_only=True)
class DraftModel:
    """A cheaper model. It samples with the model's noise, so the two agree as often as they can."""

    executor: Executor
    policy: Policy
    vocab_size: int
    shares_cache: bool
    """A quantized copy reads the model's KV cache. Another model keeps its own."""
    synchronous: bool
    """As in `Draft`."""
    chance: float
    cost: Cost
    is_ready: Callable[[], bool] = lambda: True
    _confidence: Confidence = field(init=False, factory=Confidence)
    _margins: dict[Sequence, list[float]] = field(init=False, factory=dict)
    """Of the draft tokens that are being verified."""

    def offer(self, sequence: Sequence) -> Offer | None:
        if not (self.is_ready() and self._can_draft_for(sequence)):
            return None
        stops_early = self.synchronous and self._confidence.is_known
        return Offer(_UNLIMITED, self.chance, stops_early=stops_early)

    def propose(self, offers: dict[Sequence, Offer]) -> None:
        """This takes one command, unless sampling has to see each draft token."""
        rows_each = max(self.policy.max_tokens // len(offers) - MAX_HINTS, 1)
        pending = {sequence: self._catch_up(sequence, rows_each) for sequence in offers}
        stepwise = any(map(self._must_see_tokens, offers))

        least_chance = min(offer.least_chance for offer in offers.values())
        early_stop = EarlyStop(self._confidence.chances, least_chance) if least_chance else None
        self._margins.update({sequence: [] for sequence in offers})

        while pending:
            wanted = {each: offers[each].tokens - len(each.drafts) for each in pending}
            sequences = sorted(pending, key=wanted.__getitem__, reverse=True)
            rounds = 1 if stepwise else max(wanted.values())
            command = self._command(sequences, pending, wanted, rounds)
            self.executor.submit(command._replace(early_stop=early_stop))
            drafts = self.executor.collect().drafts  # blocks until the last round has sampled

            pending = {}
            for sequence, (tokens, margins) in zip(sequences, drafts, strict=True):
                added = _add_drafts(sequence, tokens)
                self._margins[sequence] += margins[:added]
                if stepwise and 0 < added < wanted[sequence]:
                    pending[sequence] = 1
            if early_stop and early_stop.applies([self._margins[each] for each in pending]):
                break

    def settle(self, sequence: Sequence, accepted: int) -> None:
        self._confidence.note(self._margins.pop(sequence), accepted)

    def _can_draft_for(self, sequence: Sequence) -> bool:
        """A model with its own cache reads a sequence only once it is to draft for it."""
        if self.shares_cache:
            return True
        backlog = sequence.computed - sequence.draft_computed
        left = sequence.max_length - len(sequence.tokens)
        return backlog <= _BACKLOG_PER_TOKEN * left + _FREE_BACKLOG and not sequence.request.images

    def _must_see_tokens(self, sequence: Sequence) -> bool:
        """A grammar's next mask is made here. Penalties change little, and are not worth a wait."""
        if sequence.request.constraint:
            return True
        return self.synchronous and sequence.sampling.has_penalties

    def _catch_up(self, sequence: Sequence, most: int) -> int:
        """Compute all but at most so many of the sequence's tokens. Returns how many are left."""
        end = sequence.computed
        start = end - 1 if self.shares_cache else sequence.draft_computed
        sequence.draft_computed = end

        while end - start > most:
            chunk = Chunk(sequence, start, min(start + self.policy.max_tokens, end - 1))
            step = build_step([chunk], self.policy.page_size, draft=not self.shares_cache)
            np.minimum(step.tokens, self.vocab_size - 1, out=step.tokens)
            self.executor.submit(Forward(step))
            start = chunk.end
        return end - start

    def _command(
        self,
        sequences: list[Sequence],
        pending: dict[Sequence, int],
        wanted: dict[Sequence, int],
        rounds: int,
    ) -> Draft:
        takes_hints = self.synchronous and len(sequences) == 1
        described = []
        samples = []
        for sequence in sequences:
            tokens = sequence.tokens if takes_hints else sequence.tokens[-pending[sequence] :]
            described.append(
                DraftSequence(
                    tokens=np.minimum(np.frombuffer(tokens, np.int32), self.vocab_size - 1),
                    length=len(sequence.tokens),
                    pending=pending[sequence],
                    wanted=wanted[sequence],
                    stop_tokens=list(sequence.request.stop_tokens),
                    rope_shift=sequence.rope_shift,
                    adapter_slot=sequence.adapter_slot if self.shares_cache else 0,
                )
            )
            sample = sequence.latest_sampling.row()
            sample.logprobs = -1  # nobody reads a draft's
            samples.append(sample)

        tables = page_tables(sequences, self.policy.page_size, draft=not self.shares_cache)
        states = state_tables(sequences, draft=not self.shares_cache, unsettled=1)
        return Draft(described, tables, sample_batch(samples), rounds, self.synchronous, states)


def _add_drafts(sequence: Sequence, tokens: list[int]) -> int:
    """Append tokens up to the first that cannot be a draft token. Returns how many that were."""
    for count, token in enumerate(tokens):
        if token < 0 or not sequence.add_draft(token):
            return count
    return len(tokens)
