"""The constraint for `choice` in a beam search: a trie, in which each item has one spelling.

A grammar allows every way to cut an item into tokens, and beams would find the same item in many.
"""

import copy
from bisect import bisect_left
from collections.abc import Collection, Iterable


class Catalogue:
    """Token sequences, of which some part has been written: the engine's `Constraint`."""

    def __init__(
        self, items: Iterable[tuple[int, ...]], eos_tokens: Collection[int], mask_size: int
    ) -> None:
        self._items = sorted(set(items))
        self._eos_tokens = eos_tokens
        self._mask_size = mask_size
        self._written: tuple[int, ...] = ()
        self.mask = self._next_mask()

    def fork(self) -> "Catalogue":
        return copy.copy(self)

    def advance(self, token: int) -> None:
        self._written += (token,)
        self.mask = self._next_mask()

    def _next_mask(self) -> bytes:
        mask = bytearray(self._mask_size)
        for token in self._next_tokens():
            mask[token // 8] |= 1 << (token % 8)
        return bytes(mask)

    def _next_tokens(self) -> Iterable[int]:
        items = self._items
        written = self._written
        index = bisect_left(items, written)
        while index < len(items) and items[index][: len(written)] == written:
            if items[index] == written:
                yield from self._eos_tokens
                index += 1
            else:
                token = items[index][len(written)]
                yield token
                index = bisect_left(items, (*written, token + 1), index)
