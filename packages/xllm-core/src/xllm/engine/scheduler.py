"""Decides what each step computes.

There is no prefill or decode phase: a step's budget goes, by rank and then in order of arrival, to
the tokens that each sequence has not computed yet.
"""

from collections import OrderedDict
from typing import NamedTuple

from attrs import Factory, define, frozen

from xllm.engine.cache.pages import PagePool
from xllm.engine.sequence import Sequence
from xllm.params import PRIORITIES

_OFFLINE_SHARE = 16  # beside online work, offline work gets at most this part of the budget


class Chunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


@frozen(kw_only=True)
class Policy:
    page_size: int
    max_tokens: int
    max_sequences: int
    max_chunk: int | None
    """`None` never splits a prompt: one that exceeds the budget is the only prompt of its step."""
    prefix_cache: bool
    max_prompt_beside_streams: int
    """Prompt tokens in a step while an online sequence waits for its next token."""


@define
class Lane:
    """The sequences of one rank, in order of arrival."""

    running: dict[Sequence, None] = Factory(dict)
    waiting: OrderedDict[Sequence, None] = Factory(OrderedDict)


class Scheduler:
    def __init__(self, pool: PagePool, policy: Policy) -> None:
        self.pool, self.policy = pool, policy
        self.lanes = {
            (offline, level): Lane()
            for offline in (False, True)
            for level in sorted(PRIORITIES.values())
        }
        self.preempted: set[Sequence] = set()
        self.preemptions = self._prompt_budget = 0

    @property
    def running(self) -> int:
        return sum(len(lane.running) for lane in self.lanes.values())

    @property
    def waiting(self) -> int:
        return sum(len(lane.waiting) for lane in self.lanes.values())

    def add(self, sequence: Sequence) -> None:
        self.lanes[sequence.rank].waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        lane, sequence.finished = self.lanes[sequence.rank], True
        lane.waiting.pop(sequence, None)
        lane.running.pop(sequence, None)
        self.preempted.discard(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It must be run, since the pages that it fills are in the prefix cache from now on."""
        chunks: list[Chunk] = []
        budget, size, admitting = self.policy.max_tokens, self.policy.page_size, True
        streaming = any(
            each.generated
            for rank, lane in self.lanes.items()
            if not rank[0]
            for each in lane.running
        )
        self._prompt_budget = self.policy.max_prompt_beside_streams if streaming else budget
        for rank, lane in self.lanes.items():
            if rank[0] and chunks and not chunks[0].sequence.rank[0]:
                spent = sum(end - start for sequence, start, end in chunks if sequence.rank[0])
                budget = min(budget, self.policy.max_tokens // _OFFLINE_SHARE - spent)
            for sequence in list(lane.running):
                if budget <= 0 or sequence not in lane.running:
                    break
                count = self._chunk_size(sequence, budget)
                if count == 1 and sequence.computed % size not in (
                    0,
                    size - 1,
                ):  # most steps touch no page
                    sequence.computed += 1
                    chunks.append(Chunk(sequence, sequence.computed - 1, sequence.computed))
                    budget -= 1
                    continue
                while (
                    sequence in lane.running
                    and self._missing_pages(sequence, count) > self.pool.free
                ):
                    self._preempt()
                if count and sequence in lane.running:
                    chunks.append(self._take(sequence, count))
                    budget -= count
            while lane.waiting and budget > 0 and admitting:
                sequence = next(iter(lane.waiting))
                count = self._chunk_size(sequence, budget)
                crowded = count > budget and any(
                    end - start > 1 or other.rank < rank for other, start, end in chunks
                )
                if admitting := count > 0 and not crowded and self._make_room(sequence):
                    lane.running[lane.waiting.popitem(last=False)[0]] = None
                    self.preempted.discard(sequence)
                    chunks.append(self._take(sequence, count))
                    budget -= count
                else:
                    self._release(sequence)
        return chunks

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Room for up to so many tokens beyond those scheduled, as far as pages are free. Returns how many fit."""
        for _ in range(min(self._missing_pages(sequence, count), self.pool.free)):
            sequence.pages.append(self.pool.allocate())
        return min(count, len(sequence.pages) * self.policy.page_size - sequence.computed)

    def _chunk_size(self, sequence: Sequence, budget: int) -> int:
        """How many tokens to compute, after taking what the prefix cache has."""
        if (pending := sequence.pending) <= 1:
            return pending
        if self.policy.prefix_cache:
            self._reuse_prefix(sequence)
        limit = self.policy.max_chunk
        return (
            sequence.pending
            if limit is None
            else min(sequence.pending, limit, budget, self._prompt_budget)
        )

    def _missing_pages(self, sequence: Sequence, count: int) -> int:
        return -(-(sequence.computed + count) // self.policy.page_size) - len(sequence.pages)

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Skip the pages that the cache has. Done on every step, so that prompts which start alike share the work."""
        size = self.policy.page_size
        for index in range(sequence.computed // size, sequence.first_needed // size):
            page = self.pool.share(sequence.page_hash(index, size))
            if page is None:
                break
            self.pool.release(sequence.pages[index:])
            del sequence.pages[index:]
            sequence.pages.append(page)
            if not sequence.preempted:
                sequence.cached += (index + 1) * size - sequence.computed
            sequence.computed = (index + 1) * size

    def _make_room(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence fits with all its tokens, if need be at the cost of lower ranks."""
        while (
            self.running >= self.policy.max_sequences
            or self._missing_pages(sequence, sequence.pending) > self.pool.free
        ):
            if not any(lane.running for rank, lane in self.lanes.items() if rank > sequence.rank):
                return False
            self._preempt()
        return True

    def _preempt(self) -> None:
        """Send the latest arrival of the lowest rank back to the head of its queue."""
        lane = next(lane for lane in reversed(self.lanes.values()) if lane.running)
        victim, _ = lane.running.popitem()
        victim.preempted = True
        self._release(victim)
        lane.waiting[victim] = None
        lane.waiting.move_to_end(victim, last=False)
        self.preempted.add(victim)
        self.preemptions += 1

    def _take(self, sequence: Sequence, count: int) -> Chunk:
        for _ in range(self._missing_pages(sequence, count)):
            sequence.pages.append(self.pool.allocate())
        sequence.computed += count
        self._prompt_budget -= count if count > 1 else 0
        size = self.policy.page_size
        while self.policy.prefix_cache and (sequence.published + 1) * size <= min(
            sequence.computed, sequence.committed
        ):
            self.pool.publish(
                sequence.pages[sequence.published], sequence.page_hash(sequence.published, size)
            )
            sequence.published += 1
        return Chunk(sequence, sequence.computed - count, sequence.computed)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.pages))  # so that a prefix is evicted from its end
        del sequence.pages[:]
        sequence.computed = sequence.drafted = sequence.published = 0
        if not sequence.preempted:
            sequence.cached = 0
