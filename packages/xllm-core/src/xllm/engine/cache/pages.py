"""The KV pages: who holds each, and which can be found again by content."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Growth(NamedTuple):
    """How a pool grows whose pages take memory only once they are written, as on the CPU."""

    spare_pages: Callable[[], int]
    """How many more pages the machine has memory for at this moment."""
    increment: int
    """The pages to add at a time, so that memory is seldom measured."""


class PagePool:
    """Pages 1 to `size`, with their reference counts and the prefix cache.

    Page 0 is where padding rows write. A page that nobody holds stays in the prefix cache until no
    other is left. Pages that have been used go out before fresh ones, which on a host are not yet
    resident.
    """

    def __init__(self, size: int, growth: Growth | None = None) -> None:
        self.size = size
        self.capacity = 0 if growth else size
        """The pages that there is known to be memory for. Only these are given out."""
        self.holders: dict[int, int] = {}
        """The reference count of each page in use."""
        self._growth = growth
        self._touched = 0  # the highest page that was ever given out
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        """The pages that can be allocated, if need be by evicting them from the prefix cache."""
        return self.capacity - len(self.holders)

    def should_grow(self, count: int) -> bool:
        """Whether so many pages would take an eviction, while the pool is not full-grown."""
        return self.capacity < self.size and count > self.free - len(self._evictable)

    def grow(self, count: int, unwritten: int) -> None:
        """Raise the capacity for an allocation of `count` pages, as far as memory allows.

        `unwritten` pages are held already, but do not show in the machine's memory yet.
        """
        assert self._growth is not None
        untouched = self.capacity - self._touched
        spare = self._growth.spare_pages() - unwritten - untouched
        wanted = max(count - untouched - len(self._blank), self._growth.increment)
        granted = min(wanted, spare, self.size - self.capacity)
        if granted > 0 and count <= self.free + granted:
            self.capacity += granted

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.capacity:
            self._touched += 1
            page = self._touched
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self.holders[page] = 1
        return page

    def publish(self, page: int, page_hash: bytes) -> None:
        """Put a full page into the prefix cache, unless one with its content is in use.

        It replaces one that nobody holds, which could be evicted long before this one.
        """
        self.forget(page_hash)
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def forget(self, page_hash: bytes) -> None:
        """Drop the page with this content from the prefix cache, unless it is in use."""
        page = self._page_by_hash.get(page_hash)
        if page is not None and page not in self.holders:
            del self._evictable[page]
            del self._hash_by_page[page]
            del self._page_by_hash[page_hash]
            self._blank.append(page)

    def is_cached(self, page_hash: bytes) -> bool:
        return page_hash in self._page_by_hash

    def share(self, page_hash: bytes) -> int:
        """Hold the cached page with this content."""
        page = self._page_by_hash[page_hash]
        self.holders[page] = self.holders.get(page, 0) + 1
        self._evictable.pop(page, None)
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def would_free(self, pages: Iterable[int], released: Counter[int]) -> int:
        """How many of these a release would free, after those in `released`, which they join."""
        freed = 0
        for page in pages:
            released[page] += 1
            freed += released[page] == self.holders[page]
        return freed
