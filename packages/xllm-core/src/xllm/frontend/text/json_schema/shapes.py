"""Shapes: sets of JSON values of one type, with no choice in them. A schema is a union of shapes.

The values inside an array or an object stay unread, as conditions, so that recursion ends.
"""

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import inf
from typing import NamedTuple

from attrs import field, frozen

from xllm.frontend.text.json_schema.document import Place
from xllm.frontend.text.json_schema.regular import ANYTHING, Regex


class Term(NamedTuple):
    """That a value is valid under a subschema, or that it is not."""

    schema: Place
    valid: bool = True

    def opposite(self) -> "Term":
        return Term(self.schema, not self.valid)


Condition = tuple[Term, ...]
"""Terms that must all hold. Their order decides the order of properties."""

ALWAYS: Condition = ()
NEVER: Condition = (Term(Place(False)),)


def conjoin(first: Condition, second: Condition) -> Condition:
    if not first or not second:
        return first or second
    if NEVER in (first, second):
        return NEVER
    return tuple(dict.fromkeys(first + second))


@frozen(eq=False, kw_only=True)
class Shape:
    """A set of JSON values."""

    doubt: Place | None = None
    """The keyword because of which only some of these values are valid, and no grammar can say
    which. Such a shape is never written, but it counts when schemas must not overlap."""


Scalar = str | bool | int | float | None


@frozen(eq=False)
class Constants(Shape):
    """Listed scalars."""

    values: Mapping[object, Scalar]
    """By `identity`."""


def identity(value: Scalar) -> object:
    """A key under which 1 is 1.0, but is not `true`."""
    return (value,) if isinstance(value, bool) else value


def exact(number: float) -> Fraction:
    """The number as it was written, so that 0.1 is a tenth."""
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number)


class Bound(NamedTuple):
    """A lower bound, or an upper one negated. The greater of two is the stricter."""

    value: float = -inf
    exclusive: bool = False

    def admits(self, number: float) -> bool:
        return number > self.value if self.exclusive else number >= self.value

    def opposite(self) -> "Bound":
        """The bound from the other side that admits the other numbers."""
        return Bound(-self.value, not self.exclusive)


UNBOUNDED = Bound()


@frozen(eq=False)
class Numbers(Shape):
    """Numbers in a range."""

    low: Bound = UNBOUNDED
    negated_high: Bound = UNBOUNDED
    step: Fraction | None = None
    fractional: bool = False
    """Whether whole numbers are ruled out."""


@frozen(eq=False)
class Strings(Shape):
    """The strings of a regular language, but for some."""

    regex: Regex = ANYTHING
    format: Regex = ANYTHING
    """Apart from `regex`, because a string that it does not match may still be valid."""
    least: int = 0
    most: float = inf
    excluded: frozenset[str] = frozenset()


@frozen(eq=False)
class Arrays(Shape):
    """Arrays."""

    prefix: tuple[Condition, ...] = ()
    rest: Condition = ALWAYS
    least: int = 0
    most: float = inf
    contains: tuple[Condition, ...] = ()
    unique: Place | None = None
    """The keyword that asks for it."""

    def item(self, index: int) -> Condition:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class KeyRule(NamedTuple):
    """One schema's `patternProperties` and `additionalProperties`."""

    patterns: tuple[tuple[Regex, Condition], ...]
    otherwise: Condition | None


@frozen(eq=False)
class Objects(Shape):
    """Objects."""

    properties: Mapping[str, Condition] = field(factory=dict)
    """All that must hold for each listed key. The required keys are among them."""
    required: frozenset[str] = frozenset()
    rules: tuple[KeyRule, ...] = ()
    """For the keys that are not listed."""
    names: Condition = ALWAYS
    least: int = 0
    most: float = inf
    evaluated: frozenset[str] = frozenset()
    """The keys that a `properties` keyword names. They come first."""

    def unlisted(self, matches: Callable[[Regex], bool]) -> Condition:
        """What must hold under a key that is not listed, and that matches these patterns."""
        condition = ALWAYS
        for patterns, otherwise in self.rules:
            found = [value for pattern, value in patterns if matches(pattern)]
            for value in found or [otherwise or ALWAYS]:
                condition = conjoin(condition, value)
        return condition


def constants(*values: Scalar) -> Constants:
    return Constants({identity(value): value for value in values})


def merged_constants(shapes: list[Shape]) -> Constants | None:
    """All the constants of a union that are not in doubt."""
    listed = (shape for shape in shapes if isinstance(shape, Constants) and not shape.doubt)
    values = {key: value for shape in listed for key, value in shape.values.items()}
    return Constants(values) if values else None


EVERYTHING: list[Shape] = [constants(None, True, False), Numbers(), Strings(), Arrays(), Objects()]
