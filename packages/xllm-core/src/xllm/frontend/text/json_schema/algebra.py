"""The intersection and the difference of unions of shapes."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import pairwise
from math import floor, gcd, inf, lcm

from attrs import evolve

from xllm.frontend.text.json_schema import regular
from xllm.frontend.text.json_schema.document import Place
from xllm.frontend.text.json_schema.limits import MAX_CASES, Budget
from xllm.frontend.text.json_schema.regular import ANYTHING, Matcher, Regex
from xllm.frontend.text.json_schema.shapes import (
    ALWAYS,
    EVERYTHING,
    NEVER,
    Arrays,
    Bound,
    Condition,
    Constants,
    Numbers,
    Objects,
    Scalar,
    Shape,
    Strings,
    conjoin,
    exact,
    identity,
)

_MAX_PIECES = 32
"""How many ways for a shape to differ from its rivals are kept."""


class Algebra:
    """Set operations that are exact, apart from the shapes that they mark with a doubt."""

    def __init__(self, budget: Budget, peek: Callable[[Condition], list[Shape] | None]) -> None:
        self._budget = budget
        self._peek = peek
        """The shapes of a condition, or `None` if they cannot be known yet."""
        self.matcher = Matcher(budget)

    def intersect(self, left: list[Shape], right: list[Shape], keyword: Place) -> list[Shape]:
        if left is EVERYTHING or right is EVERYTHING:
            return right if left is EVERYTHING else left

        self._budget.place = keyword
        meetings = (self._meet(a, b) for a in left for b in right)
        shapes = [shape for shape in meetings if shape]
        if len(shapes) > len(left) + len(right):
            check_cases(shapes, keyword)
        return shapes

    def subtract(self, left: list[Shape], right: list[Shape], keyword: Place) -> list[Shape]:
        pieces = left
        for other in right:
            pieces = [rest for piece in pieces for rest in self._without(piece, other, keyword)]
            if len(pieces) > len(left):
                check_cases(pieces, keyword)
        return pieces

    def exactly_one(self, branches: list[list[Shape]], keyword: Place) -> list[Shape]:
        """The values that belong to one branch and to no other."""
        self._budget.place = keyword
        entries = [(index, shape) for index, shapes in enumerate(branches) for shape in shapes]
        rivals = self._rivals([shape for _, shape in entries])

        result = []
        for (branch, shape), positions in zip(entries, rivals, strict=True):
            others = [entries[i][1] for i in positions if entries[i][0] != branch]
            result += self.apart_from(shape, others, keyword, branch=shape)
        return result

    def apart_from(
        self, shape: Shape, others: list[Shape], keyword: Place, branch: Shape | None = None
    ) -> list[Shape]:
        """Like `subtract`, but pieces past a limit are put in doubt instead of being refused."""
        pieces = [shape]
        doubtful = False
        for other in others:
            split = [p for piece in pieces for p in self._without(piece, other, keyword, branch)]
            pieces = [piece for piece in split if not piece.doubt][:_MAX_PIECES]
            doubtful |= len(pieces) < len(split)
        return [*pieces, evolve(shape, doubt=shape.doubt or keyword)] if doubtful else pieces

    def _rivals(self, shapes: list[Shape]) -> Iterator[Iterable[int]]:
        """For each shape, those that may overlap it. Tags spare a union the test of every pair."""
        objects = [shape for shape in shapes if isinstance(shape, Objects)]
        keys = (
            [key for key in objects[0].properties if key in objects[0].required] if objects else []
        )
        tag_key = next((k for k in keys if all(self._tags(shape, k) for shape in objects)), None)
        tags = [self._tags(shape, tag_key) for shape in shapes]

        holders: dict[object, list[int]] = {}
        for position, shape_tags in enumerate(tags):
            for tag in shape_tags or [_UNTAGGED]:
                holders.setdefault(tag, []).append(position)

        for shape_tags in tags:
            shared = [i for tag in [*shape_tags, _UNTAGGED] for i in holders.get(tag, ())]
            self._budget.spend(1 + len(shared) // 4)
            yield sorted(set(shared)) if shape_tags else range(len(shapes))

    def _tags(self, shape: Shape, key: str | None) -> list[object]:
        """The constants that a shape is, or that it requires under a key."""
        shapes = [shape]
        if isinstance(shape, Objects) and key is not None and key in shape.required:
            shapes = self._peek(shape.properties[key]) or []
        listed = [shape for shape in shapes if isinstance(shape, Constants)]
        self._budget.spend(1 + sum(len(shape.values) for shape in listed) // 8)
        return [tag for s in listed for tag in s.values] if len(listed) == len(shapes) else []

    def admits(self, shape: Shape, value: Scalar) -> bool:
        if isinstance(shape, Constants):
            return identity(value) in shape.values
        if isinstance(shape, Strings) and isinstance(value, str):
            return (
                shape.least <= len(value) <= shape.most
                and value not in shape.excluded
                and self.matcher.matches(shape.regex, value)
                and self.matcher.matches(shape.format, value)
            )
        if isinstance(shape, Numbers) and isinstance(value, int | float):
            return (
                not isinstance(value, bool)
                and shape.low.admits(value)
                and shape.negated_high.admits(-value)
                and not (shape.step and exact(value) % shape.step)
                and not (shape.fractional and value % 1 == 0)
            )
        return False

    def property_of(self, shape: Objects, key: str) -> Condition:
        """What must hold for the value under any key."""
        if key in shape.properties:
            return shape.properties[key]

        self._budget.spend(sum(1 + len(rule.patterns) for rule in shape.rules))
        return shape.unlisted(lambda pattern: self.matcher.matches(pattern, key))

    def is_impossible(self, condition: Condition) -> bool:
        """Whether it is plain that no value meets a condition."""
        return condition == NEVER or self._peek(condition) == []

    def is_empty(self, shape: Shape) -> bool:
        """Whether it is plain that a shape has no value."""
        match shape:
            case Constants():
                return not shape.values
            case Numbers():
                return _has_no_number(shape)
            case Strings():
                return self._has_no_string(shape)
            case Arrays():
                needed = [*shape.prefix, shape.rest][: shape.least] + list(shape.contains)
                return shape.least > shape.most or any(map(self.is_impossible, needed))
        assert isinstance(shape, Objects)
        needed = [value for key, value in shape.properties.items() if key in shape.required]
        return max(shape.least, len(needed)) > shape.most or any(map(self.is_impossible, needed))

    def _has_no_string(self, shape: Strings) -> bool:
        regex = language(shape)
        if shape.excluded and regex.longest < inf:
            fitting = [text for text in sorted(shape.excluded) if self.matcher.matches(regex, text)]
            listed = regular.either(*map(regular.literal, fitting))
            regex = regular.both(regex, regular.negate(listed))
        if regex.op is regular.Op.REPEAT and regex.parts[0] is regular.ANY_CHAR:
            return False
        return self.matcher.is_empty(regex)

    def _meet(self, a: Shape, b: Shape) -> Shape | None:
        self._budget.spend()
        if isinstance(b, Constants) and not (
            isinstance(a, Constants) and len(a.values) <= len(b.values)
        ):
            a, b = b, a

        shape: Shape
        if isinstance(a, Constants):
            self._budget.spend(len(a.values) // 2)
            shape = Constants({k: value for k, value in a.values.items() if self.admits(b, value)})
        elif isinstance(a, Numbers) and isinstance(b, Numbers):
            shape = _meet_numbers(a, b)
        elif isinstance(a, Strings) and isinstance(b, Strings):
            shape = _meet_strings(a, b)
            self._budget.spend(4 + len(shape.regex.parts) + len(shape.excluded) // 32)
        elif isinstance(a, Arrays) and isinstance(b, Arrays):
            shape = _meet_arrays(a, b)
            conditions = (*shape.prefix, shape.rest, *shape.contains)
            self._budget.spend(len(conditions) + sum(map(len, conditions)) // 8)
        elif isinstance(a, Objects) and isinstance(b, Objects):
            shape = self._meet_objects(a, b)
        else:
            return None

        self._budget.spend(3)
        doubt = a.doubt or b.doubt
        if self.is_empty(shape):
            return None
        return evolve(shape, doubt=doubt) if doubt else shape

    def _meet_objects(self, a: Objects, b: Objects) -> Objects:
        described = [key for side in (a, b) for key in side.properties if key in side.evaluated]
        keys = dict.fromkeys([*described, *a.properties, *b.properties])
        properties = {k: conjoin(self.property_of(a, k), self.property_of(b, k)) for k in keys}
        terms = sum(map(len, properties.values()))
        self._budget.spend(len(keys) // 2 + (terms + len(a.rules) + len(b.rules)) // 8)
        return Objects(
            properties,
            a.required | b.required,
            tuple(dict.fromkeys(a.rules + b.rules)),
            conjoin(a.names, b.names),
            max(a.least, b.least),
            min(a.most, b.most),
            a.evaluated | b.evaluated,
        )

    def _without(
        self, shape: Shape, other: Shape, keyword: Place, branch: Shape | None = None
    ) -> list[Shape]:
        """`branch` is the branch of a `oneOf` that the shape is a piece of."""
        common = None if shape.doubt else self._meet(shape, other)
        if common is None:
            return [shape]

        ways: Iterable[Shape]
        if isinstance(shape, Constants) and isinstance(common, Constants):
            ways = [Constants({k: v for k, v in shape.values.items() if k not in common.values})]
        elif isinstance(shape, Objects) and isinstance(other, Objects):
            ways = self._other_objects(shape, other, keyword, branch)
        else:
            ways = _complement(common if isinstance(other, Constants) else other, shape, keyword)

        pieces = [piece for way in ways if (piece := self._meet(shape, way))]
        return [*pieces, common] if common.doubt else pieces

    def _other_objects(
        self, shape: Objects, other: Objects, keyword: Place, branch: Shape | None
    ) -> Iterator[Shape]:
        """The ways for an object not to be one of `other`."""
        may_lack = other.required - shape.required
        absent = [key for key in other.properties if key in may_lack]
        for key in absent:
            yield Objects({key: NEVER})

        # A branch that can leave out a rival's key need not invent keys with wrong values.
        own_keys = branch.properties if absent and isinstance(branch, Objects) else None
        for key in {**shape.properties, **other.properties}:
            self._budget.spend()
            invented = own_keys is not None and key not in own_keys
            for term in self.property_of(other, key):
                if term not in self.property_of(shape, key):
                    wrong = {key: (term.opposite(),)}
                    yield Objects(wrong, frozenset([key]), doubt=keyword if invented else None)

        yield from (Objects(least=least, most=most) for least, most in _other_sizes(other))
        closed = any(rule == ((), NEVER) for rule in shape.rules)
        if (not closed and set(other.rules) - set(shape.rules)) or other.names != shape.names:
            yield Objects(doubt=keyword)


_UNTAGGED = object()


def language(shape: Strings) -> Regex:
    """The strings of a shape, with those that it excludes by name."""
    return regular.with_length(regular.both(shape.regex, shape.format), shape.least, shape.most)


def check_cases(shapes: list[Shape], keyword: Place) -> None:
    if len(shapes) > MAX_CASES:
        raise keyword.error(f"with the keywords beside it, makes more than {MAX_CASES} cases")


def _has_no_number(shape: Numbers) -> bool:
    if shape.fractional and shape.step and shape.step.denominator == 1:
        return True
    if -inf in (shape.low.value, shape.negated_high.value):
        return False
    if (
        shape.fractional
        and shape.low.value == -shape.negated_high.value
        and not shape.low.value % 1
    ):
        return True

    low = exact(shape.low.value)
    high = -exact(shape.negated_high.value)
    if shape.step and (shape.low.exclusive or low % shape.step):
        low = (floor(low / shape.step) + 1) * shape.step
    elif shape.low.exclusive:
        return low >= high
    return low >= high if shape.negated_high.exclusive else low > high


def common_step(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    if a and b:
        return Fraction(lcm(a.numerator, b.numerator), gcd(a.denominator, b.denominator))
    return a or b


def _meet_numbers(a: Numbers, b: Numbers) -> Numbers:
    return Numbers(
        max(a.low, b.low),
        max(a.negated_high, b.negated_high),
        common_step(a.step, b.step),
        a.fractional or b.fractional,
    )


def _meet_strings(a: Strings, b: Strings) -> Strings:
    return Strings(
        regular.both(a.regex, b.regex),
        regular.both(a.format, b.format),
        max(a.least, b.least),
        min(a.most, b.most),
        a.excluded | b.excluded,
    )


def _meet_arrays(a: Arrays, b: Arrays) -> Arrays:
    length = max(len(a.prefix), len(b.prefix))
    return Arrays(
        tuple(conjoin(a.item(index), b.item(index)) for index in range(length)),
        conjoin(a.rest, b.rest),
        max(a.least, b.least),
        min(a.most, b.most),
        tuple(dict.fromkeys(a.contains + b.contains)),
        a.unique or b.unique,
    )


def _other_sizes(shape: Strings | Arrays | Objects) -> Iterator[tuple[int, float]]:
    if shape.least:
        yield 0, shape.least - 1
    if shape.most < inf:
        yield int(shape.most) + 1, inf


def _complement(other: Shape, within: Shape, keyword: Place) -> Iterator[Shape]:
    """The ways for a value of one shape not to be of another that overlaps it."""
    if isinstance(other, Constants) and isinstance(within, Strings):
        yield Strings(excluded=frozenset(map(str, other.values.values())))
    elif isinstance(other, Constants):
        points = sorted(v for v in other.values.values() if isinstance(v, int | float))
        for low, high in pairwise([-inf, *points, inf]):
            yield Numbers(Bound(low, low > -inf), Bound(-high, high < inf))
    elif isinstance(other, Numbers) and isinstance(within, Numbers):
        yield from _other_numbers(other, within, keyword)
    elif isinstance(other, Strings) and isinstance(within, Strings):
        yield Strings(regular.negate(other.regex))
        yield Constants({text: text for text in sorted(other.excluded)})
        yield from (Strings(least=least, most=most) for least, most in _other_sizes(other))
        if other.format not in (ANYTHING, within.format):
            yield Strings(doubt=keyword)
    elif isinstance(other, Arrays) and isinstance(within, Arrays):
        yield from _other_arrays(other, within, keyword)


def _other_numbers(other: Numbers, within: Numbers, keyword: Place) -> Iterator[Shape]:
    if other.low.value > -inf:
        yield Numbers(negated_high=other.low.opposite())
    if other.negated_high.value > -inf:
        yield Numbers(low=other.negated_high.opposite())
    if other.fractional:
        yield Numbers(step=Fraction(1))
    if other.step and common_step(other.step, within.step) != within.step:
        plain = other.step == 1 and not within.step
        yield Numbers(fractional=True) if plain else Numbers(doubt=keyword)


def _other_arrays(other: Arrays, within: Arrays, keyword: Place) -> Iterator[Shape]:
    yield from (Arrays(least=least, most=most) for least, most in _other_sizes(other))

    length = max(len(other.prefix), len(within.prefix) if other.prefix else 0)
    for index in range(length):
        for term in other.item(index):
            yield Arrays(prefix=(*[ALWAYS] * index, (term.opposite(),)), least=index + 1)

    for term in other.rest:
        wrong = (term.opposite(),)
        if not other.prefix:
            yield Arrays(contains=(wrong,), least=1)
        elif not set(other.rest) <= set(within.rest):
            yield Arrays(prefix=(*[ALWAYS] * length, wrong), least=length + 1)
            yield Arrays(least=length + 2, doubt=keyword)

    for wanted in other.contains:
        yield from (Arrays(rest=(term.opposite(),)) for term in wanted)
        if len(wanted) > 1:
            yield Arrays(doubt=keyword)
    if other.unique and not within.unique:
        yield Arrays(least=2, doubt=keyword)
