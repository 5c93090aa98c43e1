"""Regular languages with intersection and complement, decided by Brzozowski derivatives."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import count
from math import inf
from weakref import WeakValueDictionary

from attrs import frozen

from xllm.frontend.text.json_schema.limits import Budget

Ranges = tuple[tuple[int, int], ...]
"""Code points, as sorted half-open ranges that do not touch."""

_CODE_POINTS = 0x110000
_SURROGATES = (0xD800, 0xE000)
_FAR = 10**15  # lengths are not worked out beyond this
_SEARCH_STEPS = 5_000


class Op(Enum):
    """What a regex does with its parts."""

    CHARS = auto()
    CONCAT = auto()
    REPEAT = auto()
    OR = auto()
    AND = auto()
    NOT = auto()


@frozen(eq=False)
class Regex:
    """A set of strings. The functions below make one object for equal expressions."""

    op: Op
    parts: tuple["Regex", ...]
    ranges: Ranges
    times: tuple[int, float]
    shortest: float
    """No string is shorter. It is 0 exactly if the empty string belongs."""
    longest: float

    @property
    def nullable(self) -> bool:
        return self.shortest == 0


_interned: WeakValueDictionary[object, Regex] = WeakValueDictionary()


def _make(
    op: Op,
    parts: tuple[Regex, ...],
    lengths: tuple[float, float],
    ranges: Ranges = (),
    times: tuple[int, float] = (1, 1),
) -> Regex:
    key = (op.value, parts, ranges, times)
    return _interned.get(key) or _interned.setdefault(
        key, Regex(op, parts, ranges, times, *lengths)
    )


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return tuple(merged)


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The other characters. Surrogates are not characters."""
    edges = [0, *(edge for span in merge([*ranges, _SURROGATES]) for edge in span), _CODE_POINTS]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return tuple((start, end) for start, end in gaps if start < end)


def covers(ranges: Ranges, code: int) -> bool:
    index = bisect_right(ranges, (code, _CODE_POINTS))
    return index > 0 and code < ranges[index - 1][1]


NOTHING = _make(Op.OR, (), (inf, 0))
EMPTY = _make(Op.CONCAT, (), (0, 0))


def chars(ranges: Ranges) -> Regex:
    return _make(Op.CHARS, (), (1, 1), ranges) if ranges else NOTHING


def literal(text: str) -> Regex:
    return concat(*(chars(((ord(char), ord(char) + 1),)) for char in text))


def _flatten(op: Op, parts: Iterable[Regex]) -> Iterator[Regex]:
    for part in parts:
        yield from part.parts if part.op is op else (part,)


def concat(*parts: Regex) -> Regex:
    flat = tuple(_flatten(Op.CONCAT, parts))
    if NOTHING in flat:
        return NOTHING
    if len(flat) == 1:
        return flat[0]
    lengths = sum(part.shortest for part in flat), sum(part.longest for part in flat)
    return _make(Op.CONCAT, flat, lengths)


def repeat(part: Regex, least: int, most: float) -> Regex:
    if least > most:
        return NOTHING
    if most == 0 or part.longest == 0:
        return part if least else EMPTY
    if least == most == 1:
        return part
    shortest = min(least * part.shortest, _FAR) if least else 0
    lengths = shortest, most * part.longest if part.longest < _FAR else inf
    return _make(Op.REPEAT, (part,), lengths, times=(least, most))


ANY_CHAR = chars(invert(()))
ANYTHING = repeat(ANY_CHAR, 0, inf)


def either(*parts: Regex) -> Regex:
    flat = tuple(dict.fromkeys(_flatten(Op.OR, parts)))
    if ANYTHING in flat:
        return ANYTHING
    if len(flat) <= 1:
        return flat[0] if flat else NOTHING
    lengths = min(part.shortest for part in flat), max(part.longest for part in flat)
    return _make(Op.OR, flat, lengths)


def both(*parts: Regex) -> Regex:
    flat = tuple(part for part in dict.fromkeys(_flatten(Op.AND, parts)) if part is not ANYTHING)
    if len(flat) <= 1:
        return flat[0] if flat else ANYTHING

    shortest = max(part.shortest for part in flat)
    longest = min(part.longest for part in flat)
    negated = {part.parts[0] for part in flat if part.op is Op.NOT}
    if shortest > longest or not negated.isdisjoint(flat):
        return NOTHING
    return _make(Op.AND, flat, (shortest, longest)) if longest else EMPTY


def negate(part: Regex) -> Regex:
    if part.op is Op.NOT:
        return part.parts[0]
    if part is NOTHING or part is ANYTHING:
        return ANYTHING if part is NOTHING else NOTHING
    return _make(Op.NOT, (part,), (int(part.nullable), inf))


def with_length(regex: Regex, least: int, most: float) -> Regex:
    """The strings of these lengths. A bound that already holds is left out."""
    least = least if least > regex.shortest else 0
    most = most if most < regex.longest else inf
    return both(regex, repeat(ANY_CHAR, least, most))


def _leading(regex: Regex) -> Iterator[Regex]:
    """The parts that may read the first character."""
    for part in regex.parts:
        yield part
        if regex.op is Op.CONCAT and not part.nullable:
            return


class Matcher:
    """Answers questions about regexes within a budget, and never backtracks."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._derivatives: dict[tuple[Regex, int], Regex] = {}
        self._classes: dict[Regex, frozenset[Regex]] = {}
        self._alphabets: dict[frozenset[Regex], list[int]] = {}
        self._empty: dict[Regex, bool] = {}

    def matches(self, regex: Regex, text: str) -> bool:
        for char in text:
            if regex is NOTHING or regex is ANYTHING:
                break
            self._budget.spend()
            regex = self._derive(regex, ord(char))
        return regex.nullable

    def is_empty(self, regex: Regex) -> bool:
        """Whether a short search proves that there is no such string."""
        if regex not in self._empty:
            self._empty[regex] = self._search(regex)
        return self._empty[regex]

    def _search(self, regex: Regex) -> bool:
        give_up_at = self._budget.left - _SEARCH_STEPS
        order = count()
        queue = [(regex.shortest, 0, regex)]
        seen = {regex, NOTHING}
        while queue:
            state = heapq.heappop(queue)[-1]
            if state.nullable or self._budget.left < give_up_at:
                return False
            for code in self._alphabet(state):
                after = self._derive(state, code)
                if after not in seen:
                    seen.add(after)
                    heapq.heappush(queue, (after.shortest, -next(order), after))
        return True

    def _alphabet(self, regex: Regex) -> list[int]:
        """One of each kind of first character that the regex tells apart."""
        classes = self._first_classes(regex)
        if classes not in self._alphabets:
            edges = {edge for part in (ANY_CHAR, *classes) for span in part.ranges for edge in span}
            self._budget.spend(len(edges) * len(classes) // 4)
            kinds = {
                tuple(covers(part.ranges, code) for part in classes): code
                for code in sorted(edges)
                if covers(ANY_CHAR.ranges, code)
            }
            self._alphabets[classes] = list(kinds.values())
        return self._alphabets[classes]

    def _first_classes(self, regex: Regex) -> frozenset[Regex]:
        if regex.op is Op.CHARS:
            return frozenset([regex])
        if regex not in self._classes:
            self._classes[regex] = frozenset().union(*map(self._first_classes, _leading(regex)))
        return self._classes[regex]

    def _derive(self, regex: Regex, code: int) -> Regex:
        """What may follow this first character."""
        if regex.op is Op.CHARS:
            return EMPTY if covers(regex.ranges, code) else NOTHING
        if (regex, code) not in self._derivatives:
            self._budget.spend(2 + len(regex.parts) // 4)
            self._derivatives[regex, code] = self._combine(regex, code)
        return self._derivatives[regex, code]

    def _combine(self, regex: Regex, code: int) -> Regex:
        derived = [self._derive(part, code) for part in _leading(regex)]
        match regex.op:
            case Op.CONCAT:
                self._budget.spend(len(derived) * len(regex.parts) // 8)
                live = ((i, head) for i, head in enumerate(derived) if head is not NOTHING)
                return either(*(concat(head, *regex.parts[i + 1 :]) for i, head in live))
            case Op.REPEAT:
                least, most = regex.times
                return concat(derived[0], repeat(regex.parts[0], max(least - 1, 0), most - 1))
            case Op.OR:
                return either(*derived)
            case Op.AND:
                return both(*derived)
            case _:
                return negate(derived[0])
