"""The ways to guess tokens."""

from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
from attrs import frozen

from xllm.engine.sampling import sample_batch
from xllm.engine.scheduler import Chunk, Policy
from xllm.engine.sequence import Sequence
from xllm.engine.step import Executor, Sampling, build_step

_BACKLOG_PER_TOKEN = 4
_HINTS = 2


class Offer(NamedTuple):
    """How often guesses stand is measured for each kind of offer on its own."""

    most: int
    chance: float
    """That a guess stands, until that has been measured."""


class Cost(NamedTuple):
    """Of a round of guesses, as shares of a step of the model. Measurements correct it."""

    reading: float
    arithmetic: float


class Proposer(Protocol):
    @property
    def cost(self) -> Cost: ...

    def offer(self, sequence: Sequence) -> Offer | None:
        """This must be cheap."""

    def propose(self, counts: dict[Sequence, int]) -> None:
        """Make up to so many calls of `Sequence.add_draft` on each. Their pages have room for that."""


_MATCHES = {
    1: Offer(1, 0.15),
    2: Offer(2, 0.3),
    3: Offer(3, 0.45),
    5: Offer(5, 0.6),
    8: Offer(64, 0.8),
}
"""By how many tokens repeat."""


class PromptLookup:
    """Where the last few tokens have come up before, it guesses that the same will follow."""

    cost = Cost(0.005, 0.005)

    def offer(self, sequence: Sequence) -> Offer | None:
        return self._match(sequence)[1]

    def propose(self, counts: dict[Sequence, int]) -> None:
        for sequence, count in counts.items():
            start, offer = self._match(sequence)
            for place in range(start, start + min(count, offer.most if offer else 0)):
                if not sequence.add_draft(sequence.tokens[place]):
                    break

    def _match(self, sequence: Sequence) -> tuple[int, Offer | None]:
        """With where the continuation of the longest and latest match starts."""
        size, text = sequence.tokens.itemsize, sequence.tokens[: sequence.committed].tobytes()
        best, end = None, len(text) - size
        for length, offer in _MATCHES.items():
            found = text.rfind(tail := text[-length * size :], 0, end)
            while found > 0 and found % size:  # across two tokens
                found = text.rfind(tail, 0, found + len(tail) - 1)
            if found < 0:
                break
            best, end = offer, found + len(tail)
        return end // size, best


@frozen
class DraftModel:
    """A cheaper model, which samples with the same noise, so that the two agree as often as they can."""

    executor: Executor
    policy: Policy
    vocab_size: int
    shares_cache: bool
    """A copy of the model reads the model's keys and values. Another keeps its own, under the same page numbers."""
    chance: float
    cost: Cost

    def offer(self, sequence: Sequence) -> Offer | None:
        """A model with its own cache reads a sequence only when it is first asked, and only if that can pay."""
        left = sequence.max_length - len(sequence.tokens)
        pays = (
            sequence.computed - sequence.draft_computed <= _BACKLOG_PER_TOKEN * left + 64
            and not sequence.request.images
        )
        return Offer(64, self.chance) if self.shares_cache or pays else None

    def propose(self, counts: dict[Sequence, int]) -> None:
        """A lone sequence leaves the draft arithmetic to spare, so there it speculates too, on any hint from lookup."""
        most = self.policy.max_tokens // len(counts) - _HINTS
        starts = {sequence: self._catch_up(sequence, most) for sequence in counts}
        while starts:
            settled = {sequence: len(sequence.tokens) for sequence in starts}
            if len(counts) == 1:
                [(lone, count)] = counts.items()
                PromptLookup().propose({lone: min(count - len(lone.draft_states) - 1, _HINTS)})
            tokens, starts = iter(self._sample(starts, settled)), {}
            for sequence, length in settled.items():
                own = list(islice(tokens, len(sequence.tokens) - length + 1))
                agreed = next(
                    (i for i, hint in enumerate(sequence.tokens[length:]) if hint != own[i]),
                    len(own) - 1,
                )
                sequence.truncate(length + agreed)
                if (
                    own[agreed] >= 0
                    and sequence.add_draft(own[agreed])
                    and len(sequence.draft_states) < counts[sequence]
                ):
                    starts[sequence] = length + agreed

    def _sample(self, starts: dict[Sequence, int], settled: dict[Sequence, int]) -> list[int]:
        """Compute each sequence from its start, and sample after its last settled token and after each hint."""
        self._forward(
            [Chunk(sequence, start, len(sequence.tokens)) for sequence, start in starts.items()]
        )
        rows, samples, first_row = [], [], 0
        for sequence, start in starts.items():
            for position in range(settled[sequence] - 1, len(sequence.tokens)):
                rows.append(first_row + position - start)
                samples.append(sequence.sampling_after(position).row())
            first_row += len(sequence.tokens) - start
        self.executor.sample([Sampling(np.array(rows, np.int32), sample_batch(samples))], [])
        return self.executor.collect().tokens

    def _catch_up(self, sequence: Sequence, most: int) -> int:
        """Compute all but at most so many of the sequence's last tokens, and return where those start."""
        end = sequence.computed
        start, sequence.draft_computed = (
            end - 1 if self.shares_cache else sequence.draft_computed,
            end,
        )
        while end - start > max(most, 1):
            self._forward(
                [Chunk(sequence, start, start := min(start + self.policy.max_tokens, end - 1))]
            )
        return start

    def _forward(self, chunks: list[Chunk]) -> None:
        step = build_step(chunks, self.policy.page_size, draft=True)
        np.minimum(step.tokens, self.vocab_size - 1, out=step.tokens)
        self.executor.forward(step)
