"""Prompt lookup: finding where a sequence's last few tokens have come up before."""

from array import array
from typing import NamedTuple

NGRAM_LENGTHS = (1, 2, 3, 5, 8)


class Repeat(NamedTuple):
    """An earlier occurrence of a sequence's last tokens."""

    length: int
    """One of `NGRAM_LENGTHS`."""
    end: int
    """The index of the token that followed it."""


def find_repeat(tokens: "array[int]") -> Repeat | None:
    """The longest repeat of the last tokens, and of those the latest."""
    width = tokens.itemsize
    text = tokens.tobytes()
    end = len(text) - width

    repeat = None
    for length in NGRAM_LENGTHS:
        ngram = text[-length * width :]
        found = text.rfind(ngram, 0, end)
        while found > 0 and found % width:  # it starts in the middle of a token
            found = text.rfind(ngram, 0, found + len(ngram) - 1)
        if found < 0:
            break
        end = found + len(ngram)
        repeat = Repeat(length, end // width)
    return repeat
