"""Tokenizes long text a piece at a time.

The tokenizers library needs about 150 bytes of memory for each byte of text. Pieces end where no
token can span the cut, so their ids are those of the whole text.
"""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from xllm.errors import TOO_LONG, RequestError

PIECE = 2**16
"""In characters, like the sizes below."""
MAX_UNBROKEN = 400_000
"""The longest piece, for text that has no place to cut."""
_SHORT = 4096
_CONTEXT = 256
_TRIES = 32
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")


class PiecewiseEncoder:
    """An encoder whose callers' long pieces take turns on two threads, which bounds memory."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "xllm-tokenizer")

    def pieces(self, codec: Any, text: str, field: str) -> Iterator[list[int]]:
        """The token ids of each piece in turn."""
        if len(text) <= _SHORT:
            yield _encode(codec, text)
            return

        start = 0
        while start < len(text):
            end = _piece_end(codec, text, start, field)
            # On its own, a piece would get the space that SentencePiece puts before a text.
            context = text[max(start - _CONTEXT, 0) : start]
            tokens = self._threads.submit(_encode, codec, context + text[start:end]).result()
            yield tokens[len(_encode(codec, context)) :]
            start = end


def _encode(codec: Any, text: str) -> list[int]:
    [encoding] = codec.encode_batch_fast([text], add_special_tokens=False)  # frees the GIL
    tokens: list[int] = encoding.ids
    return tokens


def _piece_end(codec: Any, text: str, start: int, field: str) -> int:
    position = start + PIECE
    farthest = start + PIECE + MAX_UNBROKEN
    for _ in range(_TRIES):
        word_end = _WORD_END.search(text, position, farthest)
        if word_end is None:
            break
        if _can_cut(codec, text, word_end.start()):
            return word_end.start()
        position = word_end.start() + _CONTEXT

    if len(text) > farthest:
        problem = f"has more than {MAX_UNBROKEN} characters in a row without a word break"
        raise RequestError(field, problem, TOO_LONG)
    return len(text)


def _can_cut(codec: Any, text: str, cut: int) -> bool:
    """Whether the text after `cut` leaves the tokens before it as they are."""
    before = text[cut - _CONTEXT : cut]
    after = text[cut : cut + _CONTEXT]
    alone = _encode(codec, before)
    return _encode(codec, before + after)[: len(alone)] == alone
