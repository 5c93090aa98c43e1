"""The pages and the recurrent state of each sequence: match a prefix, allocate, commit and free."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import chain

from xllm.backend import ceil_div
from xllm.engine.cache.groups import CacheGroup
from xllm.engine.cache.layout import CacheLayout
from xllm.engine.cache.pages import PagePool
from xllm.engine.sequence import Sequence

PageCounts = Counter[PagePool]
"""So many pages of each pool. A state's slot is a page of its own pool."""


class CacheManager:
    """Keeps each sequence's page tables, one for each cache group, and its recurrent state."""

    def __init__(
        self,
        layout: CacheLayout,
        page_size: int,
        *,
        prefix_cache: bool,
        chunked_prefill: bool,
        running: list[Collection[Sequence]],
    ) -> None:
        self.pools = list(dict.fromkeys(group.pool for group in layout.groups))
        self.groups = [
            CacheGroup(pool, number, window, page_size, lookahead)
            for number, (pool, window, lookahead) in enumerate(layout.groups)
        ]
        self._full_groups = [group for group in self.groups if not group.window_pages]
        self._sliding_groups = [group for group in self.groups if group.window_pages]
        self._states = layout.states
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._chunked_prefill = chunked_prefill
        self._running = running  # live views of all that hold pages

    def longest_sequence(self, context: int) -> int:
        """The most tokens of one sequence. If windows leave no bound, at least the context."""

        def is_too_long(length: int) -> bool:
            needed = self._by_pool(self._least_lengths(0, length))
            return any(count > pool.size for pool, count in needed.items())

        most = max(self.pools[0].size, ceil_div(context, self._page_size))
        return bisect_left(range(1, most + 1), True, key=is_too_long) * self._page_size

    def match_prefix(self, sequence: Sequence) -> None:
        """Skip the tokens that the prefix cache has, taking its pages in place of our own."""
        if not sequence.tables:
            sequence.tables = [array("i") for _ in self.groups]
            if self._states:
                self._states.begin(sequence)
        size = self._page_size
        start = sequence.computed // size
        limit = sequence.first_needed // size
        if not (self._prefix_cache or sequence.is_beam) or limit <= start:
            return

        hashes = sequence.page_hashes(limit, size)
        known = self._known_pages(hashes, start, limit)
        end = self._longest_hit(hashes, start, known)
        if state := sequence.state:
            state.store.resume(state, hashes, end, known)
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

    def uncached(self, sequence: Sequence) -> int:
        """The tokens that it would have left to compute after `match_prefix`."""
        if sequence.capacity or not self._prefix_cache:
            return sequence.pending
        limit = sequence.first_needed // self._page_size
        hashes = sequence.page_hashes(limit, self._page_size)
        hit = self._longest_hit(hashes, 0, self._known_pages(hashes, 0, limit))
        return sequence.pending - hit * self._page_size

    def should_wait(self, sequence: Sequence) -> bool:
        """Whether its prefix hit will be longer once a prompt of this step has got further."""
        return self._states is not None and self._states.is_promised_more(sequence)

    def shortage(self, sequence: Sequence, headroom: int = 0) -> PageCounts:
        """What a waiting sequence lacks to start, with so many pages to spare in each group.

        Its prefix must have been matched.
        """
        pairs = zip(sequence.tables, self._starting_lengths(sequence), strict=True)
        needed = self._by_pool([max(length - len(table), 0) + headroom for table, length in pairs])
        if self._states:
            needed[self._states.pool] = 1
        return self._unavailable(needed)

    def allocate(self, sequence: Sequence) -> None:
        """Give it that: pages for all its tokens, but in a sliding group for one window only."""
        self._extend(sequence, self._starting_lengths(sequence))
        if state := sequence.state:
            state.live = state.store.pool.allocate()

    def add_page(self, sequence: Sequence) -> bool:
        """Raise a full sequence's capacity by a page, unless that takes more than is free."""
        capacity = sequence.capacity
        self._extend_towards(sequence, capacity + 1)
        return sequence.capacity > capacity

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Add free pages for up to so many tokens beyond those computed. Returns how many fit."""
        if state := sequence.state:
            count = state.store.limit(sequence, state, count)
        if sequence.computed + count > sequence.capacity:
            self._extend_towards(sequence, sequence.computed + count)
        return min(count, sequence.capacity - sequence.computed)

    def enough_to_free(
        self, candidates: list[Sequence], pages: PageCounts
    ) -> list[Sequence] | None:
        """The fewest leading candidates, at least one, whose end would free so many pages."""
        in_tables = sum(len(table) for each in candidates for table in each.tables)
        if any(pages[pool] > in_tables for pool in self.pools):
            return None

        pages = pages.copy()
        released: dict[PagePool, Counter[int]] = defaultdict(Counter)
        for count, candidate in enumerate(candidates, 1):
            for pool in pages:
                pages[pool] -= pool.would_free(self._held_pages(candidate, pool), released[pool])
            if max(pages.values(), default=0) <= 0:
                return candidates[:count]
        return None

    def commit(self, sequence: Sequence) -> None:
        """Offer the prefix cache the pages that the steps scheduled so far fill."""
        filled = min(sequence.computed, sequence.committed) // self._page_size
        if filled > sequence.published and (self._prefix_cache or sequence.is_beam):
            hashes = sequence.page_hashes(filled, self._page_size)
            for group, table in zip(self.groups, sequence.tables, strict=True):
                group.publish(table, hashes, sequence.published, filled)
        sequence.published = filled

    def slide_windows(self) -> None:
        """Free the pages and slots that no later step reads. Call it between steps."""
        if self._states:
            self._states.start_step()
        if not self._sliding_groups:
            return
        for sequence in chain.from_iterable(self._running):
            if sequence.computed // self._page_size > sequence.window_end:
                self.commit(sequence)
                self._slide(sequence)

    def free(self, sequence: Sequence) -> None:
        """Give a sequence's pages back. The full ones stay in the prefix cache."""
        self.commit(sequence)
        for pool in self.pools:
            pool.release(self._held_pages(sequence, pool))
        if state := sequence.state:
            state.store.free(sequence, state)
        sequence.tables = []
        sequence.capacity = 0
        sequence.computed = 0
        sequence.draft_computed = 0
        sequence.published = 0
        sequence.window_end = 0
        if not sequence.was_preempted:
            sequence.cached = 0

    def _known_pages(self, hashes: list[bytes], start: int, end: int) -> int:
        """The most pages, from `start` to `end`, that all the groups without a window have."""
        for group in self._full_groups:
            end = group.first_miss(hashes, start, end)
        return end

    def _longest_hit(self, hashes: list[bytes], start: int, end: int) -> int:
        """The most pages, from `start` to `end`, after which states and windows could go on."""
        # A shorter hit needs an earlier window, so each miss has all these groups look again.
        while True:
            if self._states:
                end = self._states.last_snapshot(hashes, start, end)
            misses = (group.first_miss(hashes, start, end) for group in self._sliding_groups)
            miss = min(misses, default=end)
            if miss == end:
                return end
            end = miss

    def _slide(self, sequence: Sequence) -> None:
        for group, table in zip(self.groups, sequence.tables, strict=True):
            group.slide(table, sequence.window_end, sequence.published)
        sequence.window_end = sequence.published

    def _held_pages(self, sequence: Sequence, pool: PagePool) -> Iterable[int]:
        """The last ones first, so that a prefix is evicted from its end in all groups alike."""
        if sequence.state and pool is sequence.state.store.pool:
            return sequence.state.held
        held = [
            (group.first_kept(sequence.window_end), table)
            for group, table in zip(self.groups, sequence.tables, strict=False)
            if group.pool is pool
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
        for group, table, length in zip(self.groups, sequence.tables, lengths, strict=True):
            for _ in range(len(table), length):
                table.append(group.pool.allocate())
        pages = min(map(len, sequence.tables), default=sequence.max_length)  # an encoder has none
        sequence.capacity = pages * self._page_size

    def _extend_towards(self, sequence: Sequence, capacity: int) -> None:
        """Lengthen all its tables for so many tokens, or as far as free pages allow."""
        length = ceil_div(capacity, self._page_size)
        for pool in self.pools:
            self._grow(pool, self._missing_in(pool, sequence, length))
            while self._missing_in(pool, sequence, length) > pool.free:
                length -= 1
        self._extend(sequence, [length] * len(self.groups))

    def _missing_in(self, pool: PagePool, sequence: Sequence, length: int) -> int:
        """The pages of this pool that a sequence's tables lack to have this length."""
        pairs = zip(self.groups, sequence.tables, strict=True)
        return sum([max(length - len(table), 0) for group, table in pairs if group.pool is pool])

    def _by_pool(self, of_each_group: list[int]) -> PageCounts:
        counts: PageCounts = Counter()
        for group, count in zip(self.groups, of_each_group, strict=True):
            counts[group.pool] += count
        return counts

    def _unavailable(self, pages: PageCounts) -> PageCounts:
        """Those that cannot be had, once the pools have grown as far as they may."""
        unavailable: PageCounts = Counter()
        for pool, count in pages.items():
            self._grow(pool, count)
            if count > pool.free:
                unavailable[pool] = count - pool.free
        return unavailable

    def _grow(self, pool: PagePool, count: int) -> None:
        if pool.should_grow(count):
            pool.grow(count, self._unwritten(pool))

    def _unwritten(self, pool: PagePool) -> int:
        """The pages that are held, but that no step has written yet."""
        running = chain.from_iterable(self._running)
        if self._states and pool is self._states.pool:
            return sum(each.state.source != each.state.live for each in running if each.state)
        return sum(
            len(table) - sequence.computed // self._page_size
            for sequence in running
            for group, table in zip(self.groups, sequence.tables, strict=True)
            if group.pool is pool
        )
