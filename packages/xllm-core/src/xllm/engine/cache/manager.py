"""The pages of each sequence: match a prefix, allocate, publish and free."""

from collections.abc import Collection

from xllm.backend import ceil_div
from xllm.engine.cache.pages import PagePool
from xllm.engine.sequence import Sequence


class CacheManager:
    """Keeps the sequences' page tables in line with the pool."""

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        *,
        prefix_cache: bool,
        running: list[Collection[Sequence]],
    ) -> None:
        self._pool = pool
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._running = running  # live views of all that hold pages

    def missing_pages(self, sequence: Sequence, tokens: int) -> int:
        """The pages that a sequence lacks for so many tokens beyond those computed."""
        return ceil_div(sequence.computed + tokens, self._page_size) - len(sequence.pages)

    def shortage(self, count: int) -> int:
        """How many of so many pages cannot be had, once the pool has grown as far as it may."""
        if self._pool.should_grow(count):
            unwritten = sum(
                len(sequence.pages) - sequence.computed // self._page_size
                for sequences in self._running
                for sequence in sequences
            )
            self._pool.grow(count, unwritten)
        return max(count - self._pool.free, 0)

    def allocate(self, sequence: Sequence, count: int) -> None:
        for _ in range(count):
            sequence.pages.append(self._pool.allocate())

    def match_prefix(self, sequence: Sequence) -> None:
        """Skip the tokens that the prefix cache has, taking its pages in place of our own."""
        if not self._prefix_cache:
            return
        size = self._page_size
        for index in range(sequence.computed // size, sequence.first_needed // size):
            page = self._pool.share(sequence.page_hash(index, size))
            if page is None:
                break
            if index < len(sequence.pages):
                self._pool.release([sequence.pages[index]])
                sequence.pages[index] = page
            else:
                sequence.pages.append(page)

            end = (index + 1) * size
            if not sequence.was_preempted:
                sequence.cached += end - sequence.computed
            sequence.computed = end

    def publish(self, sequence: Sequence) -> None:
        """Offer the prefix cache the pages that the steps scheduled so far fill."""
        size = self._page_size
        full = min(sequence.computed, sequence.committed) // size
        if self._prefix_cache:
            for index in range(sequence.published, full):
                self._pool.publish(sequence.pages[index], sequence.page_hash(index, size))
        sequence.published = full

    def free(self, sequence: Sequence) -> None:
        """Give a sequence's pages back. The full ones stay in the prefix cache."""
        self.publish(sequence)
        self._pool.release(reversed(sequence.pages))  # so that a prefix is evicted from its end
        del sequence.pages[:]
        sequence.computed = 0
        sequence.draft_computed = 0
        sequence.published = 0
        if not sequence.was_preempted:
            sequence.cached = 0
