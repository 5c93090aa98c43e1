"""`uniqueItems`, which no grammar can say: a guard masks the tokens that lead to a duplicate."""

import copy
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from xllm.frontend.text.json_schema.cursor import ESCAPE, OBJECT, STRING, Cursor, Follower
from xllm.frontend.text.json_schema.rules import SET_PROBE

_PUNCTUATION = b"[]{},: "

# Kinds of token that may lead to a duplicate whichever strings the set holds.
_OPENS_AND_STARTS_SECOND_ITEM = rb"[\[{].*, ."
_ENDS_STRING_AND_STARTS_ITEM = rb'".*, .'
_ENDS_STRING_AND_ITEM = rb'".*,'
_STARTS_ITEM = rb", ."
_ENDS_WORD_OR_CONTAINER = rb'^[^"]*[0-9.\]}][,\]}]|^[a-z]*[,\]}]'
_ONLY_PUNCTUATION_AND_ZEROS = rb"^[\]\[{},: .0-]+$"
_ENDS_IN_IDLE_DIGIT = rb"\.[0-9]*0$|[0-9]\.$"
_DIGITS = rb"^[+-]?[0-9]+$"


class Vocabulary:
    """The tokens as bytes, indexed for the guard."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.data = [
            b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
            for token in range(tokenizer.vocab_size)
        ]
        self._sorted = sorted((data, token) for token, data in enumerate(self.data))
        self._sorted_bare = sorted(
            (data.lstrip(_PUNCTUATION), token)
            for token, data in enumerate(self.data)
            if data and data[0] in _PUNCTUATION
        )

        self.outside_sets = self._matching(_OPENS_AND_STARTS_SECOND_ITEM)
        self.in_strings = self._matching(_ENDS_STRING_AND_STARTS_ITEM)
        self.in_last_string = self._matching(_ENDS_STRING_AND_ITEM)
        self.in_exponents = self._matching(_DIGITS)
        self.between_strings = self._matching(
            _ENDS_STRING_AND_ITEM,
            _STARTS_ITEM,
            _ENDS_WORD_OR_CONTAINER,
            _ONLY_PUNCTUATION_AND_ZEROS,
            _ENDS_IN_IDLE_DIGIT,
        )

    def _matching(self, *patterns: bytes) -> NDArray[np.intp]:
        search = re.compile(b"|".join(patterns), re.DOTALL).search
        return np.array([token for token, data in enumerate(self.data) if search(data)], np.intp)

    def starting_with(self, prefix: bytes, after_punctuation: bool) -> Iterator[int]:
        indexes = [self._sorted, self._sorted_bare] if after_punctuation else [self._sorted]
        for entries in indexes:
            for index in range(bisect_left(entries, (prefix,)), len(entries)):
                data, token = entries[index]
                if not data.startswith(prefix):
                    break
                yield token


class SetGuard:
    """Puts the guard around the parsers of one tokenizer."""

    def __init__(
        self, tokenizer: LLTokenizer, new_parser: Callable[[LLTokenizer, str], LLMatcher]
    ) -> None:
        self._tokenizer = tokenizer
        self._new_parser = new_parser

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    def wrap(self, parser: LLMatcher, lark: str) -> "LLMatcher | GuardedParser":
        """`parser` is `lark` at its start, and is returned as it is if that has no set."""
        if SET_PROBE not in lark or parser.is_error():
            return parser

        by_byte = self._new_parser(LLTokenizer("byte"), lark.replace(SET_PROBE, "\n"))
        start = Cursor()
        return GuardedParser(parser, self._vocabulary, Follower(by_byte, start), start)


class GuardedParser:
    """An `LLMatcher`, as far as the engine uses one, whose sets hold no item twice."""

    def __init__(
        self, inner: LLMatcher, vocabulary: Vocabulary, follower: Follower, cursor: Cursor
    ) -> None:
        self._inner = inner
        self._vocabulary = vocabulary
        self._follower = follower
        self._cursor = cursor
        self._error = ""

    def is_error(self) -> bool:
        return bool(self.get_error())

    def get_error(self) -> str:
        return self._inner.get_error() or self._follower.error() or self._error

    def deep_copy(self) -> "GuardedParser":
        other = copy.copy(self)
        other._inner = self._inner.deep_copy()
        if not self._cursor.length:  # later copies stay close together, and can share one
            other._follower = self._follower.copy()
        return other

    def consume_token(self, token: int) -> bool:
        if not self._inner.consume_token(token):
            return False

        cursor = self._follower.after(self._cursor, self._vocabulary.data[token])
        if cursor is None:
            self._error = "an item of a set was repeated"
            return False
        self._cursor = cursor
        return True

    def compute_bitmask(self) -> bytes:
        mask = self._inner.compute_bitmask()
        tokens = self._suspects()
        if not len(tokens) or self.is_error():
            return mask

        bits = np.frombuffer(mask, np.uint8)
        allowed = tokens[(bits[tokens // 8] >> (tokens % 8)) & 1 == 1]
        edited = bytearray(mask)
        for token in set(allowed.tolist()):
            if self._follower.after(self._cursor, self._vocabulary.data[token]) is None:
                edited[token // 8] &= ~(1 << (token % 8))
        if edited.count(0) == len(edited):
            self._error = "a set needs more different items than its schema allows"
        return bytes(edited)

    def _suspects(self) -> NDArray[np.intp]:
        """The few tokens that are worth trying out. After any other, the item is new."""
        cursor = self._cursor
        vocabulary = self._vocabulary
        if cursor.container is None:
            return vocabulary.outside_sets

        kinds = vocabulary.between_strings
        if cursor.mode in (STRING, ESCAPE):
            kinds = vocabulary.in_last_string if self._may_be_last() else vocabulary.in_strings
        elif cursor.in_exponent():
            kinds = np.concatenate([kinds, vocabulary.in_exponents])
        if cursor.text is None:
            return kinds

        repeats = [
            token
            for stem in cursor.stems_from(cursor.text)
            if (rest := stem[len(cursor.text) :])
            for token in vocabulary.starting_with(rest, after_punctuation=not cursor.text)
        ]
        return np.concatenate([kinds, np.array(repeats, np.intp)])

    def _may_be_last(self) -> bool:
        """Whether the string may use up a set, so that no comma can follow."""
        container = self._cursor.container
        while container:
            if container.exhausted and container.opener == OBJECT:
                return True
            container = container.outer
        return len(list(islice(self._follower.ways_on(self._cursor), 2))) < 2
