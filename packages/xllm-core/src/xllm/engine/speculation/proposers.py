"""The ways to guess tokens."""

from typing import Protocol

import numpy as np
from attrs import frozen

from xllm.engine.sampling import sample_batch
from xllm.engine.scheduler import Chunk, Policy
from xllm.engine.sequence import Sequence
from xllm.engine.step import Executor, Sampling, build_step

_MATCHES = ((3, 2), (5, 4), (8, 64))  # how many tokens must repeat, and how many are then worth guessing
_BACKLOG_PER_TOKEN = 4


class Proposer(Protocol):
    @property
    def expected(self) -> tuple[float, float]:
        """Until they are measured: the chance that a guess stands, and its cost as a share of a step."""

    def offer(self, sequence: Sequence) -> int:
        """The most tokens that it would guess. This must be cheap."""

    def propose(self, counts: dict[Sequence, int]) -> None:
        """Make up to so many calls of `Sequence.guess` on each. Their pages have room for that."""


class PromptLookup:
    """Where the last few tokens have come up before, it guesses that the same will follow."""

    expected = 0.6, 0.0

    def offer(self, sequence: Sequence) -> int:
        return self._match(sequence)[1]

    def propose(self, counts: dict[Sequence, int]) -> None:
        for sequence, count in counts.items():
            start = self._match(sequence)[0]
            for place in range(start, start + count):
                if not sequence.guess(sequence.tokens[place]):
                    break

    def _match(self, sequence: Sequence) -> tuple[int, int]:
        """Where the continuation starts, and how much of it is worth guessing."""
        size, best = sequence.tokens.itemsize, (0, 0)
        text = sequence.tokens[: sequence.committed].tobytes()
        for length, worth in _MATCHES:
            found = text.rfind(text[-length * size :], 0, -size)
            if found < 0 or found % size:
                break
            best = found // size + length, worth
        return best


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
        left = sequence.request.max_tokens - sequence.generated
        pays = sequence.computed - sequence.drafted <= _BACKLOG_PER_TOKEN * left + 64 and not sequence.request.images
        return left if self.shares_cache or pays else 0

    def propose(self, counts: dict[Sequence, int]) -> None:
        chunks = [self._catch_up(sequence, self.policy.max_tokens // len(counts)) for sequence in counts]
        while chunks:
            self._forward(chunks)
            rows = np.cumsum([end - start for _, start, end in chunks], dtype=np.int32) - 1
            batch = sample_batch([sequence.latest_sampling.row() for sequence, _, _ in chunks])
            self.executor.sample([Sampling(rows, batch)], [])
            chunks = [
                Chunk(sequence, end, end + 1)
                for (sequence, _, end), token in zip(chunks, self.executor.collect().tokens, strict=True)
                if token >= 0 and sequence.guess(token) and len(sequence.guesses) < counts[sequence]
            ]

    def _catch_up(self, sequence: Sequence, most: int) -> Chunk:
        """The sequence's last tokens, at most so many, once all before them are in the cache."""
        end = sequence.computed
        start, sequence.drafted = end - 1 if self.shares_cache else sequence.drafted, end
        while end - start > most:
            self._forward([Chunk(sequence, start, start := min(start + self.policy.max_tokens, end - 1))])
        return Chunk(sequence, start, end)

    def _forward(self, chunks: list[Chunk]) -> None:
        step = build_step(chunks, self.policy.page_size)
        np.minimum(step.tokens, self.vocab_size - 1, out=step.tokens)
        self.executor.forward(step)
