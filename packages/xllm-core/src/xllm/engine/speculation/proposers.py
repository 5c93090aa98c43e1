"""The ways to guess tokens."""

from itertools import islice
from typing import Protocol

import numpy as np
from attrs import frozen

from xllm.engine.sampling import sample_batch
from xllm.engine.scheduler import Chunk, Policy
from xllm.engine.sequence import Sequence
from xllm.engine.step import Executor, Sampling, build_step

_BACKLOG_PER_TOKEN = 4


class Proposer(Protocol):
    @property
    def expected(self) -> tuple[float, float]:
        """Until they are measured: the chance that a guess stands, and its cost as a share of a step."""

    def offer(self, sequence: Sequence) -> int:
        """The most tokens that it would guess. This must be cheap."""

    def propose(self, counts: dict[Sequence, int]) -> None:
        """Make up to so many calls of `Sequence.guess` on each. Their pages have room for that."""


@frozen
class PromptLookup:
    """Where the last few tokens have come up before, it guesses that the same will follow."""

    matches: tuple[tuple[int, int], ...] = ((3, 2), (5, 4), (8, 64))
    """How many tokens must repeat, and how many are then worth guessing."""
    expected = 0.6, 0.0

    def offer(self, sequence: Sequence) -> int:
        return self._match(sequence)[1]

    def propose(self, counts: dict[Sequence, int]) -> None:
        for sequence, count in counts.items():
            start, worth = self._match(sequence)
            for place in range(start, start + min(count, worth)):
                if not sequence.guess(sequence.tokens[place]):
                    break

    def _match(self, sequence: Sequence) -> tuple[int, int]:
        """Where the continuation starts, and how much of it is worth guessing."""
        size, best = sequence.tokens.itemsize, (0, 0)
        text = sequence.tokens[: sequence.committed].tobytes()
        for length, worth in self.matches:
            found = text.rfind(text[-length * size :], 0, -size)
            if found < 0 or found % size:
                break
            best = found // size + length, worth
        return best


_HINTS = PromptLookup(((1, 2), (2, 2), (3, 2), (5, 3)))


@frozen
class DraftModel:
    """A cheaper model, which samples with the same noise, so that the two agree as often as they can."""

    executor: Executor
    policy: Policy
    vocab_size: int
    shares_cache: bool
    """A copy of the model reads the model's keys and values. Another keeps its own, under the same page numbers."""
    expected: tuple[float, float]

    def offer(self, sequence: Sequence) -> int:
        """A model with its own cache reads a sequence only when it is first asked, and only if that can pay."""
        left = sequence.longest - len(sequence.tokens)
        pays = sequence.computed - sequence.drafted <= _BACKLOG_PER_TOKEN * left + 64 and not sequence.request.images
        return left if self.shares_cache or pays else 0

    def propose(self, counts: dict[Sequence, int]) -> None:
        """A lone sequence leaves the draft arithmetic to spare, so there it speculates too, on any hint from lookup."""
        starts = {sequence: self._catch_up(sequence, self.policy.max_tokens // len(counts) - 3) for sequence in counts}
        while starts:
            settled = {sequence: len(sequence.tokens) for sequence in starts}
            if len(counts) == 1:
                _HINTS.propose({sequence: count - len(sequence.guesses) - 1 for sequence, count in counts.items()})
            self._forward([Chunk(sequence, start, len(sequence.tokens)) for sequence, start in starts.items()])
            rows, samples, first_row = [], [], 0
            for sequence, start in starts.items():
                for position in range(settled[sequence] - 1, len(sequence.tokens)):
                    rows.append(first_row + position - start)
                    samples.append(sequence.sampling_after(position).row())
                first_row += len(sequence.tokens) - start
            self.executor.sample([Sampling(np.array(rows, np.int32), sample_batch(samples))], [])
            tokens, starts = iter(self.executor.collect().tokens), {}
            for sequence, length in settled.items():
                own = list(islice(tokens, len(sequence.tokens) - length + 1))
                agreed = next((i for i, hint in enumerate(sequence.tokens[length:]) if hint != own[i]), len(own) - 1)
                sequence.keep(length + agreed)
                if own[agreed] >= 0 and sequence.guess(own[agreed]) and len(sequence.guesses) < counts[sequence]:
                    starts[sequence] = length + agreed

    def _catch_up(self, sequence: Sequence, most: int) -> int:
        """Compute all but at most so many of the sequence's last tokens, and return where those start."""
        end = sequence.computed
        start, sequence.drafted = end - 1 if self.shares_cache else sequence.drafted, end
        while end - start > max(most, 1):
            self._forward([Chunk(sequence, start, start := min(start + self.policy.max_tokens, end - 1))])
        return start

    def _forward(self, chunks: list[Chunk]) -> None:
        step = build_step(chunks, self.policy.page_size)
        np.minimum(step.tokens, self.vocab_size - 1, out=step.tokens)
        self.executor.forward(step)
