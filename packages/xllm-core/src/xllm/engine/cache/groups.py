"""Cache groups as the scheduler sees them: which pages of a sequence each one keeps."""

from array import array

from xllm.backend import ceil_div
from xllm.engine.cache.pages import PagePool

_NO_PAGE = 0


def window_pages(window: int | None, page_size: int) -> int | None:
    """The full pages that a window keeps before the one being written. `None` is all."""
    return max(ceil_div(window - 1, page_size), 1) if window else None


class CacheGroup:
    """Layers that share a page table. With a sliding window, the pages behind it are freed.

    Positions are counted in pages. A sequence that has `filled` pages is writing the next one.
    """

    def __init__(
        self, pool: PagePool, number: int, window: int | None, page_size: int, lookahead: int = 0
    ) -> None:
        self.pool = pool
        self._suffix = b"/" * number  # groups keep different values for the same tokens
        self.window_pages = window_pages(window, page_size)
        self._written_pages = 1 + ceil_div(lookahead, page_size)

    def first_kept(self, filled: int) -> int:
        return max(filled - self.window_pages, 0) if self.window_pages else 0

    def least_length(self, filled: int, wanted: int) -> int:
        """The length of table that is enough to get to `wanted` pages, in the smallest steps."""
        if not self.window_pages:
            return wanted
        return min(wanted, self.first_kept(filled) + self.window_pages + self._written_pages)

    def first_miss(self, hashes: list[bytes], start: int, end: int) -> int:
        """The first page from `start` on that a hit up to `end` needs and cannot have, or `end`."""
        for index in range(max(start, self.first_kept(end)), end):
            if not self.pool.is_cached(hashes[index] + self._suffix):
                return index
        return end

    def take_cached(self, table: "array[int]", hashes: list[bytes], start: int, end: int) -> None:
        """Put the prefix cache's pages in place of these entries. `slide` must follow."""
        first = max(start, self.first_kept(end))
        shared = [self.pool.share(page_hash + self._suffix) for page_hash in hashes[first:end]]
        self.pool.release(table[start:end])
        table[start:end] = array("i", [_NO_PAGE] * (first - start) + shared)

    def publish(self, table: "array[int]", hashes: list[bytes], start: int, end: int) -> None:
        for index in range(start, end):
            self.pool.publish(table[index], hashes[index] + self._suffix)

    def slide(self, table: "array[int]", was_filled: int, filled: int) -> None:
        """Free the pages that have left the window.

        Their entries repeat the first page that is kept, which is full. A kernel that reads them
        before it masks them then meets no NaN, as it might in the scratch page.
        """
        first = self.first_kept(filled)
        if first:
            behind = table[self.first_kept(was_filled) : first]
            self.pool.release(page for page in behind if page != _NO_PAGE)
            table[:first] = table[first : first + 1] * first
