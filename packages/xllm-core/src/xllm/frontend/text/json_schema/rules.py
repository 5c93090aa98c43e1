"""The rules of a Lark grammar under construction."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

Symbols = tuple[str, ...]
"""One alternative. A rule that is repeated inside a symbol is also a symbol of its own."""

SET_PROBE = "\n//xllm:set"
"""Starts a comment that holds an alternative which only the guard of sets compiles."""
SET_BYTE = 1
"""What that alternative allows right after the opening bracket of a set."""


class Rules:
    """Named choices, of which only those that can be finished are printed."""

    def __init__(self) -> None:
        self.alternatives: dict[str, list[Symbols]] = {}
        self._names: dict[object, str] = {}
        self._openers: dict[str, str] = {}

    def declare(self) -> str:
        name = f"r{len(self.alternatives)}"
        self.alternatives[name] = []
        return name

    def choice(self, alternatives: Iterable[Symbols]) -> Symbols:
        options = tuple(dict.fromkeys(alternatives))
        return options[0] if len(options) == 1 else (self.named(options),)

    def named(self, options: tuple[Symbols, ...], set_opener: str | None = None) -> str:
        key = (options, set_opener)
        if key not in self._names:
            name = self._names[key] = self.declare()
            self.alternatives[name] = list(options)
            if set_opener:
                self._openers[name] = set_opener
        return self._names[key]

    def productive(self) -> set[str]:
        """The rules that derive some text."""
        waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
        ready = []
        for name, alternatives in self.alternatives.items():
            for symbols in alternatives:
                missing = set(self.used_by(symbols))
                for rule in missing:
                    waiting[rule].append((name, missing))
                if not missing:
                    ready.append(name)

        found = set()
        while ready:
            rule = ready.pop()
            found.add(rule)
            for name, missing in waiting.pop(rule, ()):
                missing.discard(rule)
                if not missing:
                    ready.append(name)
        return found

    def used_by(self, symbols: Symbols) -> list[str]:
        return [symbol for symbol in symbols if symbol in self.alternatives]

    def lines(self, productive: set[str]) -> Iterator[str]:
        for name, alternatives in self.alternatives.items():
            if name not in productive:
                continue
            kept = (s for s in alternatives if productive.issuperset(self.used_by(s)))
            line = f"{name}: " + " | ".join(map(" ".join, kept))
            if name in self._openers:
                line += f'{SET_PROBE} | {self._openers[name]} "\\u{SET_BYTE:04x}"'
            yield line


def repeated(symbols: Symbols, least: int, most: float) -> Symbols:
    if most == 0:
        return ()
    group = symbols[0] if len(symbols) == 1 else f"({' '.join(symbols)})"
    if most == float("inf"):
        return (f"{group}{{{least},}}" if least else f"{group}*",)
    return (f"{group}{{{least},{int(most)}}}",)
