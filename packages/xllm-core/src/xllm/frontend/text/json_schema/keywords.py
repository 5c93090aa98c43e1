"""The keywords of JSON Schema, read into shapes."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from math import inf, isfinite
from typing import Any

from attrs import evolve

from xllm.frontend.text.json_schema.algebra import Algebra, check_cases, common_step
from xllm.frontend.text.json_schema.document import Document, Place
from xllm.frontend.text.json_schema.formats import format_regex
from xllm.frontend.text.json_schema.limits import MAX_COMPOSITION, MAX_COUNT, Budget
from xllm.frontend.text.json_schema.patterns import PatternError, parse_pattern
from xllm.frontend.text.json_schema.regular import ANYTHING, Regex
from xllm.frontend.text.json_schema.shapes import (
    ALWAYS,
    EVERYTHING,
    NEVER,
    Arrays,
    Bound,
    Condition,
    Constants,
    KeyRule,
    Numbers,
    Objects,
    Shape,
    Strings,
    Term,
    conjoin,
    constants,
    exact,
    merged_constants,
)

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_TYPE_KEYWORDS = frozenset(
    {"type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "pattern", "format"}
    | {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"}
    | {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"}
    | {"minProperties", "maxProperties"}
)
_UNIONS = frozenset({"$ref", "allOf", "anyOf", "enum", "const"})
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "maxContains")
_DRAFT_3_ONLY = ("extends", "disallow", "divisibleBy")
_KEYWORDS = frozenset(
    {*_TYPE_KEYWORDS, *_UNIONS, *_DEPENDENCIES, *_UNSUPPORTED, *_DRAFT_3_ONLY}
    | {"oneOf", "not", "if", "unevaluatedProperties", "unevaluatedItems"}
)
_MAX_PEEK_DEPTH = 4


class _CycleError(Exception):
    """A subschema is needed to read itself."""


class Reader:
    """Reads the subschemas of one document, each once."""

    def __init__(self, schema: Mapping[str, Any], budget: Budget) -> None:
        self._document = Document(schema, budget)
        self._budget = budget
        self._conditions: dict[Place, Condition] = {}
        self._shapes: dict[Condition, list[Shape]] = {ALWAYS: EVERYTHING, NEVER: []}
        self._patterns: dict[str, Regex] = {}
        self._reading: list[Place] = []
        self._peek_depth = 0
        self.algebra = Algebra(budget, self._peek)
        self.root = self._condition(self._document.root)

    def shapes(self, condition: Condition) -> list[Shape]:
        """The values that meet a condition."""
        if condition in self._shapes:
            return self._shapes[condition]

        known = condition[:-1] if condition[:-1] in self._shapes else ALWAYS
        shapes = self._shapes[known]
        for place, valid in condition[len(known) :]:
            others = self._schema(place)
            if valid:
                shapes = self.algebra.intersect(shapes, others, place)
            else:
                shapes = [p for s in shapes for p in self.algebra.apart_from(s, others, place)]
        self._shapes[condition] = shapes
        return shapes

    def _peek(self, condition: Condition) -> list[Shape] | None:
        if condition in self._shapes or self._peek_depth == _MAX_PEEK_DEPTH:
            return self._shapes.get(condition)

        self._peek_depth += 1
        try:
            return self.shapes(condition)
        except _CycleError:
            return None
        finally:
            self._peek_depth -= 1

    def _condition(self, start: Place) -> Condition:
        """That a value is valid under a subschema, named by the end of its chain of references."""
        place = start
        chain = set()
        while place not in self._conditions:
            self._budget.spend(2)
            chain.add(place)
            if isinstance(place.value, bool):
                self._conditions[place] = ALWAYS if place.value else NEVER
            elif not isinstance(place.value, Mapping):
                raise place.error("must be a schema: an object, true or false")
            elif (keywords := _KEYWORDS.intersection(place.value)) != {"$ref"}:
                self._conditions[place] = (Term(place),) if keywords else ALWAYS
            elif (place := self._document.resolve(place["$ref"])) in chain:
                raise place["$ref"].error("leads back to itself")

        self._conditions.update(dict.fromkeys(chain, self._conditions[place]))
        return self._conditions[start]

    def _optional(self, schema: Place, keyword: str) -> Condition:
        return self._condition(schema[keyword]) if keyword in schema.value else ALWAYS

    def _subschema(self, place: Place) -> list[Shape]:
        return self.shapes(self._condition(place))

    def _schema(self, place: Place) -> list[Shape]:
        key = (Term(place),)
        if key in self._shapes:
            return self._shapes[key]
        if place in self._reading or len(self._reading) > MAX_COMPOSITION:
            if self._peek_depth:
                raise _CycleError
            if place in self._reading:
                raise place.error("refers to itself with no array or object in between")
            raise place.error(f"is inside more than {MAX_COMPOSITION} combining keywords")

        self._budget.place = place
        self._budget.spend(4)
        self._reading.append(place)
        try:
            self._shapes[key] = self._read(place)
        finally:
            self._reading.pop()
        return self._shapes[key]

    def _read(self, schema: Place) -> list[Shape]:
        """Properties come in the order in which the schema brings them up."""
        keywords = [keyword for keyword in schema.value if keyword in _KEYWORDS]
        own = self._typed(schema) if _TYPE_KEYWORDS.intersection(keywords) else EVERYTHING
        shapes = EVERYTHING
        for keyword in keywords:
            if keyword in _UNSUPPORTED or (keyword in _DRAFT_3_ONLY and self._document.is_draft_3):
                raise schema[keyword].error("is not supported")
            if keyword == "properties":
                shapes = self.algebra.intersect(shapes, own, schema)
            elif keyword in _UNIONS:
                for factor in self._factors(schema[keyword]):
                    shapes = self.algebra.intersect(shapes, factor, schema[keyword])
        if "properties" not in keywords:
            shapes = self.algebra.intersect(shapes, own, schema)

        # These split shapes, which takes fewer pieces once the rest is known.
        steps: dict[str, Callable[[list[Shape], Place], list[Shape]]] = {
            "oneOf": self._one_of,
            "not": self._not,
            "if": self._if,
            **dict.fromkeys(_DEPENDENCIES, self._dependencies),
            "unevaluatedProperties": self._unevaluated,
            "unevaluatedItems": self._unevaluated,
        }
        for keyword, step in steps.items():
            if keyword in keywords:
                shapes = step(shapes, schema[keyword])
        return shapes

    def _factors(self, keyword: Place) -> list[list[Shape]]:
        """The unions that a keyword asks a value to be in."""
        match keyword.key:
            case "$ref":
                return [self._subschema(self._document.resolve(keyword))]
            case "allOf":
                return [self._subschema(part) for part in keyword.elements()]
            case "anyOf":
                return [self._any_of(keyword)]
            case "enum":
                return [self._listed(keyword.elements())]
        return [self._listed([keyword])]

    def _any_of(self, keyword: Place) -> list[Shape]:
        every = [shape for part in keyword.elements() for shape in self._subschema(part)]
        self._budget.spend(len(every) // 4)
        shapes = list(dict.fromkeys(every))
        others = [shape for shape in shapes if shape.doubt or not isinstance(shape, Constants)]
        if len(shapes) - len(others) <= 1:
            return shapes

        merged = merged_constants(shapes) or constants()
        self._budget.spend(len(merged.values) // 8)
        return [merged, *others]

    def _listed(self, places: list[Place]) -> list[Shape]:
        self._budget.spend(len(places))
        shapes: list[Shape] = []
        scalars = []
        for place in places:
            if isinstance(place.value, list | tuple):
                items = tuple(map(_equal_to, place.elements()))
                shapes.append(Arrays(items, NEVER, len(items), len(items)))
            elif isinstance(place.value, Mapping):
                members = {key: _equal_to(member) for key, member in place.members().items()}
                shapes.append(Objects(members, frozenset(members), (KeyRule((), NEVER),)))
            elif place.value is None or isinstance(place.value, str | bool):
                scalars.append(place.value)
            else:
                scalars.append(_number(place))
        return [constants(*scalars), *shapes] if scalars else shapes

    def _one_of(self, shapes: list[Shape], keyword: Place) -> list[Shape]:
        branches = [self._subschema(part) for part in keyword.elements()]
        result = []
        for context in [EVERYTHING] if shapes is EVERYTHING else [[shape] for shape in shapes]:
            narrowed = [self.algebra.intersect(context, branch, keyword) for branch in branches]
            result += self.algebra.exactly_one(narrowed, keyword)
        return result

    def _not(self, shapes: list[Shape], keyword: Place) -> list[Shape]:
        return self.algebra.subtract(shapes, self._subschema(keyword), keyword)

    def _if(self, shapes: list[Shape], keyword: Place) -> list[Shape]:
        assert keyword.parent
        then = self.shapes(self._optional(keyword.parent, "then"))
        otherwise = self.shapes(self._optional(keyword.parent, "else"))
        return self._branch(shapes, self._subschema(keyword), then, otherwise, keyword)

    def _branch(
        self,
        shapes: list[Shape],
        test: list[Shape],
        then: list[Shape],
        otherwise: list[Shape],
        keyword: Place,
    ) -> list[Shape]:
        passed = self.algebra.intersect(shapes, test, keyword)
        failed = self.algebra.subtract(shapes, test, keyword)
        cases = self.algebra.intersect(passed, then, keyword)
        cases = cases + self.algebra.intersect(failed, otherwise, keyword)
        if len(cases) > len(shapes):
            check_cases(cases, keyword)
        return cases

    def _dependencies(self, shapes: list[Shape], keyword: Place) -> list[Shape]:
        for key, needs in keyword.members().items():
            if isinstance(needs.value, list | tuple):
                then = [_having([name.text() for name in needs.elements()])]
            else:
                then = self._subschema(needs)
            shapes = self._branch(shapes, [_having([key])], then, EVERYTHING, keyword)
        return shapes

    def _unevaluated(self, shapes: list[Shape], keyword: Place) -> list[Shape]:
        """Overlapping branches may evaluate more together than each alone: hence the doubt."""
        condition = self._condition(keyword)
        result = []
        for shape in shapes:
            closed = shape
            if isinstance(shape, Objects) and keyword.key == "unevaluatedProperties":
                closed = self._close(shape, condition)
            elif isinstance(shape, Arrays) and keyword.key == "unevaluatedItems":
                closed = evolve(shape, rest=shape.rest or condition)
            result.append(closed)
            if closed is not shape and sum(type(s) is type(shape) for s in shapes) > 1:
                result.append(evolve(shape, doubt=keyword))
            self._budget.spend(len(shapes) // 8)
        return result

    def _close(self, shape: Objects, condition: Condition) -> Objects:
        if any(rule.otherwise is not None for rule in shape.rules):
            return shape

        patterns = tuple((regex, ALWAYS) for rule in shape.rules for regex, _ in rule.patterns)
        rule = KeyRule(patterns, condition)
        others = Objects(dict.fromkeys(shape.evaluated, ALWAYS), rules=(rule,))
        properties = {
            key: conjoin(value, self.algebra.property_of(others, key))
            for key, value in shape.properties.items()
        }
        return evolve(shape, properties=properties, rules=(*shape.rules, rule))

    def _typed(self, schema: Place) -> list[Shape]:
        """What the keywords that belong to one type allow."""
        names = list(_TYPES)
        if "type" in schema.value:
            listed = schema["type"]
            places = [listed] if isinstance(listed.value, str) else listed.elements()
            names = list(dict.fromkeys(place.text() for place in places))

        shapes = [self._of_type(schema, name) for name in names]
        return [
            s for s in shapes if isinstance(s, Objects | Arrays) or not self.algebra.is_empty(s)
        ]

    def _of_type(self, schema: Place, name: str) -> Shape:
        match name:
            case "null":
                return constants(None)
            case "boolean":
                return constants(True, False)
            case "number" | "integer":
                return _numbers(schema, Fraction(1) if name == "integer" else None)
            case "string":
                return self._strings(schema)
            case "array":
                return self._arrays(schema)
            case "object":
                return self._objects(schema)
        raise schema["type"].error(f"{name[:100]!r} is not a type of JSON Schema")

    def _strings(self, schema: Place) -> Strings:
        regex = ANYTHING
        if "pattern" in schema.value:
            regex = self._pattern(schema["pattern"].text(), schema["pattern"])
        format_name = schema["format"].text() if "format" in schema.value else ""
        return Strings(regex, format_regex(format_name) or ANYTHING, *_sizes(schema, "Length"))

    def _pattern(self, text: str, place: Place) -> Regex:
        if text not in self._patterns:
            self._budget.place = place
            try:
                self._patterns[text] = parse_pattern(text, self._budget)
            except PatternError as error:
                raise place.error(str(error)) from None
        return self._patterns[text]

    def _arrays(self, schema: Place) -> Arrays:
        prefix, rest = "prefixItems", "items"
        if isinstance(schema.value.get("items"), list | tuple):
            prefix, rest = "items", "additionalItems"
        items = schema[prefix].elements() if prefix in schema.value else []

        contains = []
        if "contains" in schema.value:
            wanted = _count(schema["minContains"]) if "minContains" in schema.value else 1
            if wanted > 1:
                raise schema["minContains"].error("is supported only as 0 or 1")
            contains = [self._condition(schema["contains"])] * wanted

        least, most = _sizes(schema, "Items")
        return Arrays(
            tuple(map(self._condition, items)),
            self._optional(schema, rest),
            max(least, len(contains)),
            most,
            tuple(contains),
            schema["uniqueItems"] if schema.value.get("uniqueItems") else None,
        )

    def _objects(self, schema: Place) -> Objects:
        patterns = tuple(
            (self._pattern(text, place), self._condition(place))
            for text, place in _members(schema, "patternProperties").items()
        )
        otherwise = None
        if "additionalProperties" in schema.value:
            otherwise = self._condition(schema["additionalProperties"])
        rules = (KeyRule(patterns, otherwise),) if patterns or otherwise is not None else ()

        by_pattern = Objects(rules=(KeyRule(patterns, None),) if patterns else ())
        properties = {
            key: conjoin(self._condition(place), self.algebra.property_of(by_pattern, key))
            for key, place in _members(schema, "properties").items()
        }
        least, most = _sizes(schema, "Properties")
        names = self._optional(schema, "propertyNames")
        shape = Objects(properties, frozenset(), rules, names, least, most, frozenset(properties))
        if "required" not in schema.value:
            return shape

        required = [name.text() for name in schema["required"].elements()]
        listed = {key: self.algebra.property_of(shape, key) for key in [*properties, *required]}
        return evolve(shape, properties=listed, required=frozenset(required))


def _members(schema: Place, keyword: str) -> dict[str, Place]:
    return schema[keyword].members() if keyword in schema.value else {}


def _having(keys: list[str]) -> Shape:
    return Objects(dict.fromkeys(keys, ALWAYS), frozenset(keys))


def _equal_to(place: Place) -> Condition:
    return (Term(Place({"const": place.value}, place.parent, place.key)),)


def _number(place: Place) -> Any:
    value = place.value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise place.error("must be a number")
    if not (isfinite(value) if isinstance(value, float) else value.bit_length() <= 1024):
        raise place.error("must be a finite number")
    return value


def _count(place: Place) -> int:
    value = _number(place)
    if value < 0 or value % 1:
        raise place.error("must be a whole number, 0 or more")
    return int(value)


def _sizes(schema: Place, noun: str) -> tuple[int, float]:
    least = _count(schema[f"min{noun}"]) if f"min{noun}" in schema.value else 0
    if least > MAX_COUNT:
        raise schema[f"min{noun}"].error(f"must be at most {MAX_COUNT}")
    return least, _count(schema[f"max{noun}"]) if f"max{noun}" in schema.value else inf


def _bound(schema: Place, inclusive: str, exclusive: str, sign: int) -> Bound:
    bound = Bound()
    flag = schema.value.get(exclusive, False)  # a boolean in draft 4, and later a number
    if inclusive in schema.value:
        bound = Bound(sign * _number(schema[inclusive]), flag is True)
    if not isinstance(flag, bool):
        bound = max(bound, Bound(sign * _number(schema[exclusive]), True))
    return bound


def _numbers(schema: Place, step: Fraction | None) -> Numbers:
    if "multipleOf" in schema.value:
        if _number(schema["multipleOf"]) <= 0:
            raise schema["multipleOf"].error("must be greater than 0")
        step = common_step(step, exact(schema.value["multipleOf"]))
    low = _bound(schema, "minimum", "exclusiveMinimum", 1)
    return Numbers(low, _bound(schema, "maximum", "exclusiveMaximum", -1), step)
