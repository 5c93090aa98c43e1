"""Token sequences that a reply must not hold."""

from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache

Tokens = tuple[int, ...]


class BadWords:
    """Says which tokens would complete a bad word. It has no state, so choices can share it."""

    def __init__(self, words: Collection[Tokens]) -> None:
        self._endings: dict[Tokens, set[int]] = defaultdict(set)
        for word in words:
            self._endings[word[:-1]].add(word[-1])
        self.longest = max(map(len, words))

    def ruled_out(self, recent: Tokens) -> frozenset[int]:
        """After these last tokens of the reply."""
        endings = (self._endings.get(recent[start:], ()) for start in range(len(recent) + 1))
        return frozenset().union(*endings)


@lru_cache(16)
def bad_words(words: tuple[Tokens, ...]) -> BadWords:
    return BadWords(words)
