"""The pages of each sequence: match a prefix, allocate, commit and free."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator
from collections.abc import Sequence as Series
from itertools import chain

from xllm.backend import ceil_div
from xllm.engine.cache.groups import CacheGroup
from xllm.engine.cache.pages import PagePool
from xllm.engine.sequence import Sequence


class CacheManager:
    """Keeps each sequence's page tables, one for each cache group, over one pool of pages."""

    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        windows: Series[int | None],
        *,
        prefix_cache: bool,
        chunked_prefill: bool,
        running: list[Collection[Sequence]],
    ) -> None:
        self.groups = [
            CacheGroup(pool, number, window, page_size) for number, window in enumerate(windows)
        ]
        self._full_groups = [group for group in self.groups if not group.window_pages]
        self._sliding_groups = [group for group in self.groups if group.window_pages]
        self._pool = pool
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._chunked_prefill = chunked_prefill
        self._running = running  # live views of all that hold pages

    def longest_sequence(self, context: int) -> int:
        """The most tokens of one sequence. If windows leave no bound, at least the context."""

        def pages_needed(length: int) -> int:
            return sum(self._least_lengths(0, length))

        most = max(self._pool.size, ceil_div(context, self._page_size))
        pages = bisect_right(range(1, most + 1), self._pool.size, key=pages_needed)
        return pages * self._page_size

    def match_prefix(self, sequence: Sequence) -> None:
        """Skip the tokens that the prefix cache has, taking its pages in place of our own."""
        if not sequence.tables:
            sequence.tables = [array("i") for _ in self.groups]
        size = self._page_size
        start = sequence.computed // size
        limit = sequence.first_needed // size
        if not self._prefix_cache or limit <= start:
            return
        hashes = sequence.page_hashes(limit, size)
        end = self._longest_hit(hashes, start, limit)
        if end == start:
            return

        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.take_cached(table, hashes, start, end)
        if not sequence.was_preempted:
            sequence.cached += end * size - sequence.computed
        sequence.computed = end * size
        sequence.capacity = max(sequence.capacity, sequence.computed)
        sequence.published = end
        self._slide(sequence)

    def missing_pages(self, sequence: Sequence) -> int:
        """The pages that a waiting sequence needs to start, once its prefix has been matched."""
        return _missing(sequence, self._starting_lengths(sequence))

    def allocate(self, sequence: Sequence) -> None:
        """Give it those: pages for all its tokens, but in a sliding group for one window only."""
        self._extend(sequence, self._starting_lengths(sequence))

    def add_page(self, sequence: Sequence) -> bool:
        """Raise a full sequence's capacity by a page, unless that takes more than is free."""
        length = sequence.capacity // self._page_size + 1
        full_tables = [table for table in sequence.tables if len(table) < length]
        if self.shortage(len(full_tables)):
            return False
        for table in full_tables:
            table.append(self._pool.allocate())
        sequence.capacity += self._page_size
        return True

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Add free pages for up to so many tokens beyond those computed. Returns how many fit."""
        if sequence.computed + count > sequence.capacity:
            groups = len(self.groups)
            length = ceil_div(sequence.computed + count, self._page_size)
            missing = _missing(sequence, [length] * groups)
            available = missing - self.shortage(missing)
            while _missing(sequence, [length] * groups) > available:
                length -= 1
            self._extend(sequence, [length] * groups)
        return min(count, sequence.capacity - sequence.computed)

    def shortage(self, count: int) -> int:
        """How many of so many pages cannot be had, once the pool has grown as far as it may."""
        if self._pool.should_grow(count):
            unwritten = sum(
                len(table) - sequence.computed // self._page_size
                for sequence in chain.from_iterable(self._running)
                for table in sequence.tables
            )
            self._pool.grow(count, unwritten)
        return max(count - self._pool.free, 0)

    def enough_to_free(self, candidates: list[Sequence], pages: int) -> list[Sequence] | None:
        """The fewest leading candidates, at least one, whose end would free so many pages."""
        if sum(len(table) for each in candidates for table in each.tables) < pages:
            return None
        released: Counter[int] = Counter()
        for count, candidate in enumerate(candidates, 1):
            pages -= self._pool.would_free(self._held_pages(candidate), released)
            if pages <= 0:
                return candidates[:count]
        return None

    def commit(self, sequence: Sequence) -> None:
        """Offer the prefix cache the pages that the steps scheduled so far fill."""
        filled = min(sequence.computed, sequence.committed) // self._page_size
        if self._prefix_cache and filled > sequence.published:
            hashes = sequence.page_hashes(filled, self._page_size)
            for group, table in zip(self.groups, sequence.tables, strict=True):
                group.publish(table, hashes, sequence.published, filled)
        sequence.published = filled

    def slide_windows(self) -> None:
        """Free the pages that no later step reads. Call it between steps."""
        if not self._sliding_groups:
            return
        for sequence in chain.from_iterable(self._running):
            if sequence.computed // self._page_size > sequence.window_end:
                self.commit(sequence)
                self._slide(sequence)

    def free(self, sequence: Sequence) -> None:
        """Give a sequence's pages back. The full ones stay in the prefix cache."""
        self.commit(sequence)
        self._pool.release(self._held_pages(sequence))
        sequence.tables = []
        sequence.capacity = 0
        sequence.computed = 0
        sequence.draft_computed = 0
        sequence.published = 0
        sequence.window_end = 0
        if not sequence.was_preempted:
            sequence.cached = 0

    def _longest_hit(self, hashes: list[bytes], start: int, end: int) -> int:
        """The most pages, from `start` to `end`, after which every group could go on."""
        for group in self._full_groups:
            end = group.first_miss(hashes, start, end)

        # A shorter hit needs an earlier window, so each miss has all these groups look again.
        while True:
            misses = (group.first_miss(hashes, start, end) for group in self._sliding_groups)
            miss = min(misses, default=end)
            if miss == end:
                return end
            end = miss

    def _slide(self, sequence: Sequence) -> None:
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.slide(table, sequence.window_end, sequence.published)
        sequence.window_end = sequence.published

    def _held_pages(self, sequence: Sequence) -> Iterator[int]:
        """The last ones first, so that a prefix is evicted from its end in all groups alike."""
        held = [
            (group.first_kept(sequence.window_end), table)
            for group, table in zip(self.groups, sequence.tables, strict=False)
        ]
        if len(held) == 1:
            [(first, table)] = held
            return reversed(table[first:])
        indices = reversed(range(max(map(len, sequence.tables), default=0)))
        return (table[i] for i in indices for first, table in held if first <= i < len(table))

    def _starting_lengths(self, sequence: Sequence) -> list[int]:
        wanted = ceil_div(sequence.computed + sequence.pending, self._page_size)
        return self._least_lengths(sequence.computed // self._page_size, wanted)

    def _least_lengths(self, filled: int, wanted: int) -> list[int]:
        """Of each group's table. A prompt that runs in one step needs all its pages at once."""
        if not self._chunked_prefill:
            return [wanted] * len(self.groups)
        return [group.least_length(filled, wanted) for group in self.groups]

    def _extend(self, sequence: Sequence, lengths: list[int]) -> None:
        for table, length in zip(sequence.tables, lengths, strict=True):
            for _ in range(len(table), length):
                table.append(self._pool.allocate())
        sequence.capacity = min(map(len, sequence.tables)) * self._page_size


def _missing(sequence: Sequence, lengths: list[int]) -> int:
    """The pages that a sequence's tables lack to have these lengths."""
    pairs = zip(sequence.tables, lengths, strict=True)
    return sum(max(length - len(table), 0) for table, length in pairs)
