"""The KV pages: who holds each, and which can be found again by content."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Pages 1 to `size`. Page 0 is where padding rows write.

    A page that nobody holds stays in the prefix cache until no other is left. Pages that have been
    used go out before fresh ones, which on a host are not yet resident.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: dict[int, int] = {}
        self._touched = 0
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # cached and not held, the longest unused first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - self._touched + len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.size:
            page = self._touched = self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(page)]
        self.holders[page] = 1
        return page

    def publish(self, page: int, content: bytes) -> None:
        if content not in self._by_hash:
            self._by_hash[content], self._hash_of[page] = page, content

    def share(self, content: bytes) -> int | None:
        """Hold the page with this content, if there is one."""
        page = self._by_hash.get(content)
        if page is not None:
            self.holders[page] = self.holders.get(page, 0) + 1
            self._idle.pop(page, None)
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
