"""Scalars as Lark terminals. A string has one spelling: that of `json.dumps`, with Unicode kept."""

import json
from collections.abc import Iterable
from itertools import groupby
from math import inf

from xllm.frontend.text.json_schema.algebra import language
from xllm.frontend.text.json_schema.document import Place
from xllm.frontend.text.json_schema.limits import MAX_COUNT, Budget
from xllm.frontend.text.json_schema.numbers import multiples_rule, number_terminal
from xllm.frontend.text.json_schema.regular import ANYTHING, Op, Ranges, Regex, covers, invert
from xllm.frontend.text.json_schema.rules import repeated
from xllm.frontend.text.json_schema.shapes import Numbers, Scalar, Strings

ORIGIN = "//xllm:origin"
"""Starts a comment that gives a terminal's path in the schema."""

_QUOTE = json.dumps('"')
_ESCAPED = ((0x00, 0x20), (0x22, 0x23), (0x5C, 0x5D), (0x7F, 0x80))
_ESCAPES = {
    code: json.dumps(chr(code)).replace("\\", "\\\\")[1:-1]
    for start, end in _ESCAPED
    for code in range(start, end)
}


def spell(value: Scalar) -> str:
    """A Lark literal for a JSON scalar."""
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return json.dumps(text.encode(errors="backslashreplace").decode(), ensure_ascii=False)


class Lexemes:
    """Named terminals, each defined once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._names: dict[str, str] = {}
        self._regexes: dict[Regex, str] = {}
        self._origins: dict[str, Place] = {}

    def lines(self) -> Iterable[str]:
        yield from (f"{name}: {body}" for body, name in self._names.items())
        for name, place in self._origins.items():
            yield f"{ORIGIN} {name} {json.dumps(str(place))}"

    def _define(self, body: str, prefix: str = "T") -> str:
        self._budget.spend(1 + len(body) // 32)
        return self._names.setdefault(body, f"{prefix}{len(self._names)}")

    def constants(self, values: Iterable[Scalar]) -> str:
        return self._define(" | ".join(map(spell, values)))

    def string(self, shape: Strings, place: Place) -> str:
        quoted = self._define(f"{_QUOTE} {self._regex(language(shape))} {_QUOTE}")
        if shape.regex is not ANYTHING:
            self._origins.setdefault(quoted, place)
        if not shape.excluded:
            return quoted
        return self._define(f"{quoted} & ~{self.constants(sorted(shape.excluded))}")

    def _regex(self, regex: Regex) -> str:
        if regex not in self._regexes:
            self._regexes[regex] = self._define(self._body(regex))
        return self._regexes[regex]

    def _body(self, regex: Regex) -> str:
        match regex.op:
            case Op.CHARS:
                return _class(regex.ranges)
            case Op.CONCAT:
                return " ".join(self._sequence(regex.parts)) or '""'
            case Op.REPEAT:
                least, most = regex.times
                most = min(most, MAX_COUNT) if most < inf else inf
                return repeated((self._regex(regex.parts[0]),), least, most)[0]
            case Op.OR:
                return " | ".join(map(self._regex, regex.parts))
            case Op.AND:
                return " & ".join(map(self._regex, regex.parts))
        return f"{self._regex(ANYTHING)} & ~{self._regex(regex.parts[0])}"

    def _sequence(self, parts: Iterable[Regex]) -> Iterable[str]:
        for is_text, run in groupby(parts, _is_plain_letter):
            if is_text:
                yield json.dumps("".join(chr(part.ranges[0][0]) for part in run))
            else:
                yield from map(self._regex, run)

    def number(self, shape: Numbers, place: Place) -> str:
        self._budget.spend(40)
        if terminal := number_terminal(shape, place):
            return self._define(terminal)
        return self._define(multiples_rule(shape, place), prefix="n")


def _is_plain_letter(regex: Regex) -> bool:
    if len(regex.ranges) != 1:
        return False
    start, end = regex.ranges[0]
    return end == start + 1 < 0x80 and start not in _ESCAPES


def _class(ranges: Ranges) -> str:
    options = [escape for code, escape in _ESCAPES.items() if covers(ranges, code)]
    plain = invert([*invert(ranges), *_ESCAPED])
    if plain:
        spans = (f"\\x{{{start:x}}}-\\x{{{end - 1:x}}}" for start, end in plain)
        options.insert(0, f"[{''.join(spans)}]")
    return f"/{'|'.join(options)}/"
