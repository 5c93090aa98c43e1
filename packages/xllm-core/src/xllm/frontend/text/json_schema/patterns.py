"""The regular expressions of JSON Schema (ECMA-262), read into regular languages."""

import re
from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import NamedTuple

import numpy as np
import regex as unicode_regex

from xllm.frontend.text.json_schema.limits import MAX_COMPOSITION, MAX_COUNT, Budget
from xllm.frontend.text.json_schema.regular import (
    ANY_CHAR,
    ANYTHING,
    EMPTY,
    NOTHING,
    Op,
    Ranges,
    Regex,
    both,
    chars,
    concat,
    either,
    invert,
    merge,
    negate,
    repeat,
)


class PatternError(ValueError):
    """A pattern that is malformed or is not regular."""


def _spans(*pairs: str) -> Ranges:
    return merge((ord(pair[0]), ord(pair[-1]) + 1) for pair in pairs)


_CLASSES = {
    "d": _spans("09"),
    "w": _spans("09", "AZ", "az", "_"),
    "s": _spans("\t\r", "\u2000\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000"),
}
_DISPUTED_SPACES = _spans("\x1c\x1f", "\x85", "\ufeff")
"""Spaces to only one of Python and JavaScript. Neither `\\s` nor `\\S` writes them."""
_DOT = invert(_spans(*"\n\r\u2028\u2029"))
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "0": "\0", "b": "\b"}
_SOMETHING = repeat(ANY_CHAR, 1, inf)
_MAX_UNROLLED = 16

_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,18})(,([0-9]{0,18}))?\})\??")
_GROUP = re.compile(r"\((\?(?:[:=!]|P?<\w{1,100}>))?")
_FLAGS = re.compile(r"\(\?([isu]{1,3})\)")
_PROPERTY = re.compile(r"([pP])(\{[\w= ]{1,60}\}|[A-Z])")
_POSIX_CLASS = re.compile(r"\[:[a-z]{4,6}:\]")
_SURROGATE_PAIR = re.compile(r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE = re.compile(r"[ux]\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})")


class _Rest(NamedTuple):
    """What the rest of the string must be, which `^` makes depend on the position."""

    at_start: Regex
    later: Regex


_Piece = Regex | Callable[[_Rest], _Rest]
"""A part of a pattern. One with an anchor or a lookahead is a function of what follows it."""


def parse_pattern(pattern: str, budget: Budget) -> Regex:
    """The strings in which the pattern finds a match."""
    budget.spend(2 * len(pattern))
    rest = _before(_Parser(pattern, budget).parse(), _Rest(ANYTHING, ANYTHING))
    if rest.at_start is rest.later:
        return ANYTHING if rest.later is ANYTHING else concat(ANYTHING, rest.later)
    return either(rest.at_start, concat(_SOMETHING, rest.later))


def _before(piece: _Piece, rest: _Rest) -> _Rest:
    if not isinstance(piece, Regex):
        return piece(rest)

    if rest == (ANYTHING, ANYTHING):
        piece = _without_open_end(piece)
    later = concat(piece, rest.later)
    if not piece.nullable or rest.at_start is rest.later:
        return _Rest(later, later)
    return _Rest(either(rest.at_start, concat(both(piece, _SOMETHING), rest.later)), later)


def _without_open_end(regex: Regex) -> Regex:
    """Where anything may follow, `x{2,99}` is `x{2}`, which needs far fewer states."""
    parts = list(regex.parts) if regex.op is Op.CONCAT else [regex]
    while parts and parts[-1].nullable:
        parts.pop()
    if parts and parts[-1].op is Op.REPEAT:
        least = parts[-1].times[0]
        parts[-1] = repeat(parts[-1].parts[0], least, least)
    return concat(*parts)


def _start(rest: _Rest) -> _Rest:
    return _Rest(rest.at_start, NOTHING)


def _end(rest: _Rest) -> _Rest:
    return _Rest(*(EMPTY if regex.nullable else NOTHING for regex in rest))


def _lookahead(body: _Piece, positive: bool) -> _Piece:
    found = _before(body, _Rest(ANYTHING, ANYTHING))
    wanted = found if positive else _Rest(*map(negate, found))
    return lambda rest: _Rest(*map(both, wanted, rest))


@lru_cache(maxsize=64)
def _named_class(name: str) -> Ranges:
    """The characters of a Unicode property or a POSIX class."""
    every_char = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    try:
        return tuple(run.span() for run in unicode_regex.finditer(f"[{name}]+", every_char))
    except unicode_regex.error:
        raise PatternError(f"{name} is not a known class of characters") from None


def _with_other_case(ranges: Ranges) -> Ranges:
    added = [
        (max(start, first) ^ 32, ((min(end, last) - 1) ^ 32) + 1)
        for start, end in ranges
        for first, last in _spans("AZ", "az")
        if start < last and first < end
    ]
    return merge([*ranges, *added])


class _Parser:
    """Recursive descent over one pattern."""

    def __init__(self, text: str, budget: Budget) -> None:
        self._text = text
        self._budget = budget
        self._at = 0
        self._named: set[str] = set()
        flags = self._match(_FLAGS)
        self._flags = flags[1] if flags else ""

    def parse(self) -> _Piece:
        piece = self._alternatives(0)
        if self._at < len(self._text):
            raise PatternError("has a ) that closes nothing")
        return piece

    def _take(self, *texts: str) -> bool:
        for text in texts:
            if self._text.startswith(text, self._at):
                self._at += len(text)
                return True
        return False

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        found = syntax.match(self._text, self._at)
        if found:
            self._at = found.end()
        return found

    def _next(self) -> str:
        if self._at == len(self._text):
            raise PatternError("ends inside a class or an escape")
        self._at += 1
        return self._text[self._at - 1]

    def _alternatives(self, depth: int) -> _Piece:
        if depth > MAX_COMPOSITION:
            raise PatternError(f"nests more than {MAX_COMPOSITION} groups")
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        return self._either(options)

    def _either(self, options: list[_Piece]) -> _Piece:
        plain = [option for option in options if isinstance(option, Regex)]
        if len(plain) == len(options):
            return either(*plain)

        def choose(rest: _Rest) -> _Rest:
            at_start, later = zip(*(self._before(option, rest) for option in options), strict=True)
            return _Rest(either(*at_start), either(*later))

        return choose

    def _sequence(self, depth: int) -> _Piece:
        pieces = []
        while self._at < len(self._text) and self._text[self._at] not in "|)":
            pieces.append(self._quantified(self._atom(depth)))
        return self._concat(pieces)

    def _concat(self, pieces: list[_Piece]) -> _Piece:
        runs: list[_Piece] = []
        plain: list[Regex] = []
        for piece in pieces:
            if isinstance(piece, Regex):
                plain.append(piece)
            else:
                runs += [concat(*plain), piece]
                plain = []
        runs.append(concat(*plain))

        def follow(rest: _Rest) -> _Rest:
            for run in reversed(runs):
                rest = rest if run is EMPTY else self._before(run, rest)
            return rest

        return runs[0] if len(runs) == 1 else follow

    def _before(self, piece: _Piece, rest: _Rest) -> _Rest:
        self._budget.spend(4 + len(rest.at_start.parts) + len(rest.later.parts))
        return _before(piece, rest)

    def _quantified(self, piece: _Piece) -> _Piece:
        found = self._match(_QUANTIFIER)
        if not found:
            return piece

        least: int
        most: float
        if found[1]:
            least, most = {"*": (0, inf), "+": (1, inf), "?": (0, 1)}[found[1]]
        else:
            least = int(found[2])
            most = (int(found[4]) if found[4] else inf) if found[3] else least
        if least > most or least > MAX_COUNT or MAX_COUNT < most < inf:
            raise PatternError(f"{found[0]} must count upwards, to at most {MAX_COUNT}")

        if isinstance(piece, Regex):
            return repeat(piece, least, most)
        if most > _MAX_UNROLLED:
            raise PatternError("repeats an anchor or a lookahead, which is not supported")
        optional = self._either([piece, EMPTY])
        return self._concat([*[piece] * least, *[optional] * int(most - least)])

    def _atom(self, depth: int) -> _Piece:
        if self._take("^", r"\A"):
            return _start
        if self._take("$", r"\Z", r"\z"):
            return _end
        if self._take(r"\b", r"\B", "(?<=", "(?<!"):
            raise PatternError("has a word boundary or a lookbehind, which is not supported")
        if self._match(_QUANTIFIER):
            raise PatternError("has a quantifier with nothing to repeat")
        if group := self._match(_GROUP):
            return self._group(group[1], depth)
        if self._take("."):
            return ANY_CHAR if "s" in self._flags else chars(_DOT)

        ranges = self._class() if self._take("[") else self._cased(self._character())
        self._budget.spend(len(ranges) // 2)
        return chars(invert(invert(ranges)))  # without surrogates

    def _group(self, kind: str | None, depth: int) -> _Piece:
        if kind is None and self._take("?"):
            raise PatternError("has a kind of group that is not supported")
        body = self._alternatives(depth + 1)
        if not self._take(")"):
            raise PatternError("has a ( that is never closed")
        return _lookahead(body, positive=kind == "?=") if kind in ("?=", "?!") else body

    def _cased(self, ranges: Ranges) -> Ranges:
        return _with_other_case(ranges) if "i" in self._flags else ranges

    def _class(self) -> Ranges:
        if self._take(r"\s\S]", r"\S\s]"):
            return ANY_CHAR.ranges

        negated = self._take("^")
        members: list[tuple[int, int]] = []
        while not self._take("]"):
            if negated and self._text.startswith(r"\s", self._at):
                members += _DISPUTED_SPACES
            posix = self._match(_POSIX_CLASS)
            members += self._lookup(posix[0]) if posix else self._class_range()
        ranges = self._cased(merge(members))
        return invert(ranges) if negated else ranges

    def _class_range(self) -> Ranges:
        first = self._character()
        if self._text.startswith("-]", self._at) or not self._take("-"):
            return first

        last = self._character()
        if any(len(side) != 1 or side[0][1] - side[0][0] > 1 for side in (first, last)):
            return first + _spans("-") + last  # as in [\w-.]
        if first > last:
            raise PatternError("has a range of characters that runs backwards")
        return ((first[0][0], last[0][1]),)

    def _lookup(self, name: str) -> Ranges:
        ranges = _named_class(name)
        self._budget.spend(len(ranges) // 4 if name in self._named else 10_000)
        self._named.add(name)
        return ranges

    def _character(self) -> Ranges:
        if not self._take("\\"):
            return _spans(self._next())
        if found := self._match(_PROPERTY):
            ranges = self._lookup(rf"\p{found[2]}")
            return ranges if found[1] == "p" else invert(ranges)
        if found := self._match(_SURROGATE_PAIR):
            return _spans(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._match(_CODE):
            code = int(found[1] or found[2] or found[3], 16)
            return ((code, code + 1),) if code < 0x110000 else ()
        return self._escaped(self._next())

    def _escaped(self, char: str) -> Ranges:
        if char == "S":
            return invert(_CLASSES["s"] + _DISPUTED_SPACES)
        if char in "dwsDW":
            return _CLASSES[char] if char.islower() else invert(_CLASSES[char.lower()])
        if char in "123456789k":
            raise PatternError("has a backreference, which no grammar can enforce")
        if char.isascii() and char.isalpha() and char not in _CONTROLS:
            raise PatternError(f"has the unknown escape \\{char}")
        return _spans(_CONTROLS.get(char, char))
