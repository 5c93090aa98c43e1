"""Numbers as Lark expressions.

llguidance's own ranges are off at some ends (it lets 0 through for 0 < x < 0.05), so they are used
only beside the multiples that need its arithmetic.
"""

import json
from fractions import Fraction
from math import ceil, floor, inf, nextafter

from xllm.frontend.text.json_schema.document import Place
from xllm.frontend.text.json_schema.limits import SchemaError
from xllm.frontend.text.json_schema.shapes import Bound, Numbers, exact

_DIGITS = 40
"""Bounds are moved inwards until they have at most this many digits on either side of the point."""
_LARGEST_MULTIPLE = 2**53
_MAX_ENDINGS = 100
_WHOLE = "(0|[1-9][0-9]*)"
_TAIL = "[0-9.]*"
_NONZERO = f"/{_TAIL}[1-9]{_TAIL}/"
_NOT_WHOLE = r"/[0-9]{1,9}\.[0-9]{0,5}[1-9]0*/"  # in few enough digits that a float keeps them
_EXPONENT = "/[eE][+-]?[0-2]?[0-9]?[0-9]/"  # which keeps a float finite, and not zero


def number_terminal(shape: Numbers, place: Place) -> str | None:
    """`None` if the multiples are not known by their last digits."""
    fraction = _fraction_digits(shape)
    if fraction is None:
        return None

    low = _inclusive(shape.low, shape.step)
    negated_high = _inclusive(shape.negated_high, shape.step)
    if max(low, negated_high) >= 10**_DIGITS:
        raise place.error(f"allows only numbers of more than {_DIGITS} digits")

    digits = f"/{_WHOLE}{fraction}/"
    if shape.fractional:
        digits += f" & {_NOT_WHOLE}"
    options = []
    if low <= 0 and negated_high <= 0 and not shape.fractional:
        options.append(f"({digits} & ~{_NONZERO})")
    for sign, least, most in (("", low, -negated_high), ('"-" ', negated_high, -low)):
        if most <= 0:
            continue
        limits = [digits, _beyond(least, strict=False) if least > 0 else _NONZERO]
        if most < inf:
            limits.append("~" + _beyond(most, strict=True))
        any_size = most == inf and least <= Fraction(1, 10**_DIGITS)
        exponent = f" {_EXPONENT}?" if any_size and not (shape.step or shape.fractional) else ""
        options.append(f"{sign}({' & '.join(limits)}){exponent}")
    if not options:
        raise place.error(f"allows only numbers of more than {_DIGITS} decimals")
    return " | ".join(options)


def _fraction_digits(shape: Numbers) -> str | None:
    """A regex for what follows the whole part."""
    if shape.step is None:
        return r"(\.[0-9]+)?"
    if shape.step == 1:
        return ""

    whole, decimals = _decimal(shape.step)
    if whole == "0" and decimals.lstrip("0") == "1":
        return rf"(\.[0-9]{{1,{len(decimals)}}}0*)?"
    if shape.step.numerator > 1 or shape.step.denominator > _MAX_ENDINGS:
        return None
    endings = (_decimal(index * shape.step)[1] or "0" for index in range(shape.step.denominator))
    return rf"(\.({'|'.join(endings)})0*)?"


def _inclusive(bound: Bound, step: Fraction | None) -> Fraction | float:
    """The least number that a lower bound admits, also once it is read as a float."""
    value, exclusive = bound
    if value == -inf:
        return value
    if exclusive and not step:
        value = nextafter(value, inf) if abs(value) < 2**53 else value + abs(value) // 2**50
        exclusive = False

    unit = step or Fraction(1, 10**_DIGITS)
    units = max(exact(value), Fraction(-(10**_DIGITS))) / unit
    return (floor(units) + 1 if exclusive else ceil(units)) * unit


def _decimal(number: Fraction | float) -> tuple[str, str]:
    """The digits before and after the point."""
    whole, decimals = divmod(int(number * 10**_DIGITS), 10**_DIGITS)
    return str(whole), f"{decimals:0{_DIGITS}}".rstrip("0")


def _beyond(number: Fraction | float, strict: bool) -> str:
    """A regex that, among numbers without sign or exponent, matches those from this one up."""
    whole, decimals = _decimal(number)
    options = [f"[0-9]{{{len(whole) + 1}}}"]
    for index, digit in enumerate(map(int, whole)):
        if digit < 9:
            options.append(f"{whole[:index]}[{digit + 1}-9][0-9]{{{len(whole) - index - 1}}}")
    for index, digit in enumerate(map(int, decimals)):
        if digit < 9:
            options.append(rf"{whole}\.{decimals[:index]}[{digit + 1}-9]")

    if strict:
        options.append(rf"{whole}\.{decimals}0*[1-9]")
    else:
        options.append(rf"{whole}\.{decimals}" if decimals else whole)
    return f"/({'|'.join(options)}){_TAIL}/"


def multiples_rule(shape: Numbers, place: Place) -> str:
    """The body of a rule for the multiples of any step."""
    assert shape.step
    if shape.fractional:
        raise SchemaError(f"{place}/multipleOf", "cannot be enforced where integers are ruled out")
    whole = shape.step.denominator == 1
    schema = {
        "type": "integer" if whole else "number",
        "multipleOf": _float_for(shape.step, place),
        "x-guidance": {"whitespace_flexible": False},
    }
    for keyword, bound, sign in (("minimum", shape.low, 1), ("maximum", shape.negated_high, -1)):
        if bound.value > _LARGEST_MULTIPLE:
            raise place.error("allows only multiples beyond 2^53")
        if bound.value > -inf:
            least = _inclusive(max(bound, Bound(-_LARGEST_MULTIPLE)), shape.step)
            schema[keyword] = sign * (int(least) if whole else float(least))
    return f"%json {json.dumps(schema)}"


def _float_for(step: Fraction, place: Place) -> float:
    """The float that llguidance reads as this step, by multiplying with 10 until it is whole."""
    below = above = float(step)
    for _ in range(8):
        for candidate in (below, above):
            scaled, digits = candidate, 0
            while scaled % 1:
                scaled *= 10
                digits += 1
            if digits <= 9 and scaled < 2**28 and exact(scaled) == step * 10**digits:
                return candidate
        below = nextafter(below, 0)
        above = nextafter(above, inf)
    raise SchemaError(f"{place}/multipleOf", "has too many digits")
