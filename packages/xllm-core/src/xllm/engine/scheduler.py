"""Decides what each step computes.

There is no prefill or decode phase: a step's budget goes, in order of arrival, to the tokens that
each sequence has not computed yet.
"""

from collections import OrderedDict

from attrs import frozen

from xllm.engine.pages import PagePool
from xllm.engine.sequence import Sequence

Chunk = tuple[Sequence, int]
"""A sequence, and how many of its pending tokens a step computes."""


@frozen(kw_only=True)
class Policy:
    page_size: int
    max_tokens: int
    max_sequences: int
    max_chunk: int | None
    """`None` never splits a prompt: one that exceeds the budget is the only prompt of its step."""
    prefix_cache: bool


class Scheduler:
    def __init__(self, pool: PagePool, policy: Policy) -> None:
        self.pool, self.policy = pool, policy
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. It must be run, since the pages that it fills are in the prefix cache from now on."""
        chunks: list[Chunk] = []
        budget = self.policy.max_tokens
        for sequence in list(self.running):
            if budget <= 0 or sequence not in self.running:
                break
            self._reuse_prefix(sequence)
            count = self._chunk_size(sequence, budget)
            if self._make_room(sequence, count):
                chunks.append(self._take(sequence, count))
                budget -= count
        while self.waiting and budget > 0 and len(self.running) < self.policy.max_sequences:
            sequence = next(iter(self.waiting))
            self._reuse_prefix(sequence)
            count = self._chunk_size(sequence, budget)
            crowded = count > budget and any(size > 1 for _, size in chunks)
            if crowded or self._missing_pages(sequence, sequence.pending) > self.pool.free:
                self._release(sequence)
                break
            self.running[self.waiting.popitem(last=False)[0]] = None
            chunks.append(self._take(sequence, count))
            budget -= count
        return chunks

    def _chunk_size(self, sequence: Sequence, budget: int) -> int:
        limit = self.policy.max_chunk
        return sequence.pending if limit is None else min(sequence.pending, limit, budget)

    def _missing_pages(self, sequence: Sequence, count: int) -> int:
        return -(-(sequence.computed + count) // self.policy.page_size) - len(sequence.pages)

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Skip the pages that the cache has. Done on every step, so that prompts which start alike share the work."""
        size = self.policy.page_size
        for index in range(sequence.computed // size, sequence.first_needed // size if self.policy.prefix_cache else 0):
            page = self.pool.share(sequence.page_hash(index, size))
            if page is None:
                break
            self.pool.release(sequence.pages[index:])
            del sequence.pages[index:]
            sequence.pages.append(page)
            if not sequence.preempted:
                sequence.cached += (index + 1) * size - sequence.computed
            sequence.computed = (index + 1) * size

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempt the latest arrivals until the chunk fits. False if that took the sequence itself."""
        while self._missing_pages(sequence, count) > self.pool.free:
            victim, _ = self.running.popitem()
            victim.preempted = True
            self._release(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _take(self, sequence: Sequence, count: int) -> Chunk:
        for _ in range(self._missing_pages(sequence, count)):
            sequence.pages.append(self.pool.allocate())
        if self.policy.prefix_cache:
            size = self.policy.page_size
            for index in range(sequence.computed // size, (sequence.computed + count) // size):
                self.pool.publish(sequence.pages[index], sequence.page_hash(index, size))
        return sequence, count

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.pages))  # so that a prefix is evicted from its end
        del sequence.pages[:]
        sequence.computed = 0
        if not sequence.preempted:
            sequence.cached = 0
