"""Checks of single values, shared by engine settings and requests."""

import math
import re
import reprlib
from collections.abc import Callable
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from attrs import frozen

_SIZE = re.compile(r"(-?\d{1,20}(?:\.\d{1,20})?) ?([kKmMgGtT]?)(iB|B|)")


@frozen
class Check:
    """A test of a value, and the words for what passes it."""

    wanted: str
    accepts: Callable[[Any], bool]

    def problem(self, value: object) -> str | None:
        if self.accepts(value):
            return None
        return f"must be {self.wanted}, not {reprlib.repr(value)}"

    def or_none(self) -> "Check":
        return Check(self.wanted, lambda value: value is None or self.accepts(value))


def integer(low: float, high: float = math.inf) -> Check:
    bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
    return Check(
        f"an integer {bounds}", lambda value: _is(value, Integral) and low <= value <= high
    )


def number(low: float, high: float, *, above: bool = False) -> Check:
    """`above` leaves `low` itself out."""
    if above:
        wanted = f"a number above {low} and at most {high}"
        return Check(wanted, lambda value: _is(value, Real) and low < value <= high)
    wanted = f"a number from {low} to {high}"
    return Check(wanted, lambda value: _is(value, Real) and low <= value <= high)


def one_of(*choices: str) -> Check:
    return Check(f"one of {', '.join(choices)}", lambda value: value in choices)


def parse_size(value: Any) -> Any:
    """The number that a text such as `4k` or `2GiB` stands for. Anything else is left as it is.

    As in vLLM, `k` is 1,000 and `K` is 1,024. So is `KiB`, while `kB` and `KB` are 1,000.
    """
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if not match:
        return value
    digits, prefix, suffix = match.groups()
    is_binary = suffix == "iB" or (prefix.isupper() and not suffix)
    power = ("", "k", "m", "g", "t").index(prefix.lower())
    count = Decimal(digits) * (1024 if is_binary else 1000) ** power
    return int(count) if prefix or count == int(count) else value


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


FLAG = Check("true or false", lambda value: isinstance(value, bool))
TEXT = Check("a string", lambda value: isinstance(value, str))
