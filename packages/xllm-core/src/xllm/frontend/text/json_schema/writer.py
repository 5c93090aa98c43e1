"""Shapes as Lark rules. JSON is written on one line, since free whitespace may never end."""

from collections import defaultdict, deque
from collections.abc import Iterator
from math import inf

from attrs import evolve

from xllm.frontend.text.json_schema import regular
from xllm.frontend.text.json_schema.document import Place
from xllm.frontend.text.json_schema.keywords import Reader
from xllm.frontend.text.json_schema.lexemes import Lexemes, spell
from xllm.frontend.text.json_schema.limits import MAX_COUNT, MAX_NESTING, Budget, SchemaError
from xllm.frontend.text.json_schema.regular import Regex
from xllm.frontend.text.json_schema.rules import Rules, Symbols, repeated
from xllm.frontend.text.json_schema.shapes import (
    NEVER,
    Arrays,
    Condition,
    Constants,
    Numbers,
    Objects,
    Shape,
    Strings,
    conjoin,
    merged_constants,
)

_COMMA = '", "'
_COLON = '": "'
_MAX_KEY_CLASSES = 32
"""Beyond these, a key may not match several `patternProperties`."""
_MAX_COUNTED_KEYS = 16
"""With more listed keys, room is kept for all of them under `maxProperties`, if there is room."""


class Writer:
    """Writes a rule for each condition that the root can reach, breadth first."""

    def __init__(self, reader: Reader, budget: Budget) -> None:
        self._reader = reader
        self._algebra = reader.algebra
        self._budget = budget
        self._rules = Rules()
        self._lexemes = Lexemes(budget)
        self._symbols: dict[Condition, str] = {}
        self._conditions: dict[str, Condition] = {}
        self._pending: deque[tuple[str, list[Shape], int]] = deque()
        self._depth = 0

    def write(self) -> str:
        root = self._value(self._reader.root)
        while self._pending:
            name, shapes, self._depth = self._pending.popleft()
            place = _place(self._conditions[name])
            self._budget.place = place
            if self._depth > MAX_NESTING:
                raise place.error(f"is inside more than {MAX_NESTING} arrays and objects")
            self._rules.alternatives[name] = self._alternatives(shapes, place)

        productive = self._rules.productive()
        if root in self._rules.alternatives and root not in productive:
            raise self._why_impossible(root, productive)
        lines = [f"start: {root}", *self._rules.lines(productive), *self._lexemes.lines()]
        return "%lark {\n" + "\n".join(lines) + "\n}"

    def _why_impossible(self, rule: str, productive: set[str]) -> SchemaError:
        visited = set()
        condition = self._reader.root
        while rule not in visited:
            visited.add(rule)
            if self._conditions.get(rule) not in (None, NEVER):
                condition = self._conditions[rule]
            used = (n for s in self._rules.alternatives[rule] for n in self._rules.used_by(s))
            rule = next((name for name in used if name not in productive), rule)
        return self._doubt(condition) or _place(condition).error(
            "allows no value that can be written"
        )

    def _doubt(self, condition: Condition) -> SchemaError | None:
        keyword = next((s.doubt for s in self._reader.shapes(condition) if s.doubt), None)
        reason = "rules out values in a way that no grammar can enforce"
        return keyword.error(reason) if keyword else None

    def _value(self, condition: Condition) -> str:
        if condition in self._symbols:
            return self._symbols[condition]

        shapes = [shape for shape in self._reader.shapes(condition) if not shape.doubt]
        if (
            not shapes
            and all(term.valid for term in condition)
            and (error := self._doubt(condition))
        ):
            raise error

        if shapes and not any(isinstance(shape, Arrays | Objects) for shape in shapes):
            (name,) = self._rules.choice(self._alternatives(shapes, _place(condition)))
        else:
            name = self._rules.declare()
            self._conditions[name] = condition
            self._pending.append((name, shapes, self._depth + 1))
        self._symbols[condition] = name
        return name

    def _alternatives(self, shapes: list[Shape], place: Place) -> list[Symbols]:
        alternatives: list[Symbols] = []
        if values := merged_constants(shapes):
            alternatives.append((self._lexemes.constants(values.values.values()),))
        for shape in shapes:
            self._budget.spend(4)
            match shape:
                case Numbers():
                    alternatives.append((self._lexemes.number(shape, place),))
                case Strings():
                    alternatives.append((self._lexemes.string(shape, place),))
                case Arrays():
                    alternatives += self._array(shape)
                case Objects():
                    alternatives += self._object(shape)
        return list(dict.fromkeys(alternatives))

    def _array(self, shape: Arrays) -> list[Symbols]:
        if shape.contains and not _is_plain_list(shape):
            shape = _with_contained_first(shape)
        if shape.unique and shape.most > 1:
            shape = self._as_set(shape, shape.unique)
        if shape.least > shape.most:
            return []

        bodies: list[Symbols] = [] if shape.least else [()]
        if shape.contains:
            bodies += self._containing(shape)
        elif shape.most:
            bodies.append(self._items(shape))
        options = tuple(('"["', *body, '"]"') for body in bodies)
        if shape.unique and shape.most > 1:
            return [(self._rules.named(options, set_opener='"["'),)]
        return list(options)

    def _as_set(self, shape: Arrays, keyword: Place) -> Arrays:
        """The guard needs the same choice of items at every index."""
        first = shape.item(0)
        if not all(_reads_alike(item, first) for item in shape.prefix):
            return self._distinct_tuple(shape, keyword)
        if shape.prefix and (shape.rest or shape.most <= len(shape.prefix)):
            most = min(shape.most, len(shape.prefix))
            shape = shape if _reads_alike(shape.rest, first) else evolve(shape, most=most)

        items = self._reader.shapes(first)
        most = shape.most
        if all(isinstance(item, Constants) for item in items):
            values = merged_constants(items)
            most = min(most, len(values.values) if values else 0)
        return evolve(shape, prefix=(), rest=first, most=most)

    def _distinct_tuple(self, shape: Arrays, keyword: Place) -> Arrays:
        for index, item in enumerate(shape.prefix):
            for earlier in shape.prefix[:index]:
                self._budget.spend()
                if self._reader.shapes(conjoin(earlier, item)):
                    raise keyword.error("is not supported for a tuple whose items overlap in part")
        return evolve(shape, unique=None, most=min(shape.most, len(shape.prefix)))

    def _items(self, shape: Arrays) -> Symbols:
        """One or more items."""
        most = min(shape.most, MAX_COUNT) if shape.most < inf else inf
        prefix = [self._value(item) for item in shape.prefix[: int(min(most, len(shape.prefix)))]]
        self._budget.spend(len(prefix))
        tail: Symbols = ()
        if most > len(prefix):
            tail = _separated(
                self._value(shape.rest), shape.least - len(prefix), most - len(prefix)
            )

        for index in reversed(range(len(prefix))):
            options = [(prefix[index], _COMMA, *tail)] if tail else []
            if index + 1 >= shape.least:
                options.append((prefix[index],))
            self._budget.spend(len(tail) // 64)
            tail = self._rules.choice(options)
        return tail

    def _containing(self, shape: Arrays) -> list[Symbols]:
        item = self._value(shape.rest)
        wanted = self._value(conjoin(shape.rest, shape.contains[0]))
        others = _separated(item, 1, inf)
        up_to = self._rules.choice([(wanted,), (*others, _COMMA, wanted)])
        return [up_to, (*up_to, _COMMA, *others)]

    def _object(self, shape: Objects) -> list[Symbols]:
        names = [name for name in self._reader.shapes(shape.names) if not name.doubt]
        members: list[tuple[Symbols, bool]] = []
        for key, condition in shape.properties.items():
            self._budget.spend(2 + len(names) // 2 + len(key) // 32)
            named = not shape.names or any(self._algebra.admits(name, key) for name in names)
            required = key in shape.required
            if required or (named and condition != NEVER):
                value = self._value(condition if named else NEVER)
                members.append(((spell(key), _COLON, value), required))

        extras = tuple(self._extra_members(shape, names))
        extra = self._rules.named(extras) if extras else None
        options = tuple(('"{"', *body, '"}"') for body in self._bodies(shape, members, extra))
        if shape.least > 1 and not members:
            return [(self._rules.named(options, set_opener='"{"'),)]
        return list(options)

    def _bodies(
        self, shape: Objects, members: list[tuple[Symbols, bool]], extra: str | None
    ) -> Iterator[Symbols]:
        """The listed members in their order, and then the others."""
        roomy = shape.most >= len(members) + (0 if len(members) > _MAX_COUNTED_KEYS else inf)
        cap = max(shape.least, 1) if roomy else int(min(shape.most, len(members))) + 1
        most = min(shape.most, MAX_COUNT) if shape.most < inf else inf

        for count, listed in self._by_count(members, cap).items():
            if shape.least <= count <= most:
                yield listed

            # Keys may repeat, and so count once, unless the guard of sets watches them.
            missing = shape.least - count
            room = most - (len(members) if roomy and count == cap else count)
            if extra and room >= max(missing, 1) and (missing <= 1 or not members):
                others = _separated(extra, missing, room)
                yield (*listed, _COMMA, *others) if listed else others

    def _by_count(self, members: list[tuple[Symbols, bool]], cap: int) -> dict[int, Symbols]:
        """The ways to write each number of the members, where `cap` stands for that or more.

        Halving keeps the grammar shallow, which llguidance's compiler needs.
        """
        if not members:
            return {0: ()}
        if len(members) == 1:
            member, required = members[0]
            return {1: member} if required else {0: (), 1: member}

        half = len(members) // 2
        heads = self._by_count(members[:half], cap)
        tails = self._by_count(members[half:], cap)
        self._budget.spend(len(heads) * len(tails) // 2)
        ways = defaultdict(list)
        for before, head in heads.items():
            for after, tail in tails.items():
                joined = (*head, _COMMA, *tail) if head and tail else head + tail
                ways[min(before + after, cap)].append(joined)
        return {count: self._rules.choice(options) for count, options in ways.items()}

    def _extra_members(self, shape: Objects, names: list[Shape]) -> Iterator[Symbols]:
        listed = frozenset(shape.properties)
        for matched, regex in self._key_classes(shape):
            self._budget.spend(sum(len(rule.patterns) for rule in shape.rules))
            condition = shape.unlisted(matched.__contains__)
            if condition == NEVER:
                continue

            unlisted: list[Shape] = [Strings(regex, excluded=listed)]
            keys = self._algebra.intersect(unlisted, names, _place(condition))
            for key in self._alternatives(keys, _place(condition)):
                yield (*key, _COLON, self._value(condition))

    def _key_classes(self, shape: Objects) -> list[tuple[frozenset[Regex], Regex]]:
        """Keys, divided by the patterns that they match."""
        is_empty = self._algebra.matcher.is_empty
        classes: list[tuple[frozenset[Regex], Regex]] = [(frozenset(), regular.ANYTHING)]
        patterns = list(dict.fromkeys(regex for rule in shape.rules for regex, _ in rule.patterns))
        for pattern in patterns:
            divided = []
            for matched, regex in classes:
                self._budget.spend(8 + len(regex.parts))
                if any(is_empty(regular.both(other, pattern)) for other in matched):
                    divided.append((matched, regex))
                    continue
                divided.append((matched, regular.both(regex, regular.negate(pattern))))
                if not matched or len(classes) < _MAX_KEY_CLASSES:
                    divided.append((matched | {pattern}, regular.both(regex, pattern)))
            classes = divided
        return classes


def _place(condition: Condition) -> Place:
    return (condition or NEVER)[0].schema


def _reads_alike(a: Condition, b: Condition) -> bool:
    return [(t.schema.value, t.valid) for t in a] == [(t.schema.value, t.valid) for t in b]


def _is_plain_list(shape: Arrays) -> bool:
    return len(shape.contains) == 1 and not shape.prefix and shape.least <= 1 and shape.most == inf


def _with_contained_first(shape: Arrays) -> Arrays:
    """Where the length is counted, the items that must be there come first."""
    length = max(len(shape.prefix), len(shape.contains))
    prefix = [shape.item(index) for index in range(length)]
    for index, wanted in enumerate(shape.contains):
        prefix[index] = conjoin(prefix[index], wanted)
    least = max(shape.least, len(shape.contains))
    return evolve(shape, prefix=tuple(prefix), least=least, contains=())


def _separated(rule: str, least: int, most: float) -> Symbols:
    """A rule from `least` to `most` times, and at least once."""
    return (rule, *repeated((_COMMA, rule), max(least - 1, 0), most - 1))
