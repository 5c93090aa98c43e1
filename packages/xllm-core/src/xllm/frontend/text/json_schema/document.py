"""The subschemas of a schema, their paths, and the references between them."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from xllm.frontend.text.json_schema.limits import Budget, SchemaError

_LONGEST_KEY = 100
_INDEX = re.compile("0|[1-9][0-9]{0,9}")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class Place:
    """A value in the schema and where it stands. There is one object for each place."""

    __slots__ = ("_children", "key", "parent", "value")

    def __init__(self, value: Any, parent: "Place | None" = None, key: str | int = "#") -> None:
        self.value = value
        self.parent = parent
        self.key = key
        self._children: dict[str | int, Place] = {}

    def __getitem__(self, key: str | int) -> "Place":
        if key not in self._children:
            self._children[key] = Place(self.value[key], self, key)
        return self._children[key]

    def __str__(self) -> str:
        keys = []
        place: Place | None = self
        while place:
            keys.append(str(place.key)[:_LONGEST_KEY].replace("~", "~0").replace("/", "~1"))
            place = place.parent
        return "/".join(reversed(keys))

    def error(self, reason: str) -> SchemaError:
        return SchemaError(str(self), reason)

    def follow(self, pointer: str) -> "Place | None":
        """The place that a JSON pointer, as a URI's fragment writes it, leads to from here."""
        first, *steps = unquote(pointer).split("/")
        if first:
            return None

        place = self
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            value = place.value
            if isinstance(value, Mapping) and key in value:
                place = place[key]
            elif isinstance(value, list) and _INDEX.fullmatch(key) and int(key) < len(value):
                place = place[int(key)]
            else:
                return None
        return place

    def elements(self) -> list["Place"]:
        if not isinstance(self.value, list | tuple):
            raise self.error("must be an array")
        return [self[index] for index in range(len(self.value))]

    def members(self) -> dict[str, "Place"]:
        if not isinstance(self.value, Mapping) or not all(isinstance(k, str) for k in self.value):
            raise self.error("must be an object")
        return {key: self[key] for key in self.value}

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("must be a string")
        return self.value


class Document:
    """A whole schema, in which `$ref` is looked up. Nothing is ever fetched."""

    def __init__(self, schema: Mapping[str, Any], budget: Budget) -> None:
        self.root = Place(schema)
        self._budget = budget
        dialect = str(schema.get("$schema"))
        self.is_draft_3 = "draft-03" in dialect
        self._id_keyword = "id" if "draft-04" in dialect or self.is_draft_3 else "$id"

    def resolve(self, reference: Place) -> Place:
        text = reference.text()
        resource, base = self._resource_of(reference)
        if text == "#" or text.startswith("#/"):
            target = self._follow(resource, text[1:])
        else:
            uri = _join(base, text)
            address, _, fragment = uri.partition("#")
            target = self._named.get(uri) or self._follow(self._named.get(address), fragment)
        if target is None:
            raise reference.error(f"{text[:200]!r} is not in this schema, and nothing is fetched")
        return target

    def _follow(self, place: Place | None, pointer: str) -> Place | None:
        self._budget.spend(pointer.count("/"))
        return place.follow(pointer) if place else None

    def _id_of(self, place: Place) -> str:
        name = place.value.get(self._id_keyword) if isinstance(place.value, Mapping) else None
        return name if isinstance(name, str) else ""

    def _resource_of(self, place: Place) -> tuple[Place, str]:
        """The nearest schema around a place that has an address, and that address."""
        resources = []
        while place.parent:
            self._budget.spend()
            place = place.parent
            if self._id_of(place).partition("#")[0]:
                resources.append(place)

        base = ""
        for resource in reversed(resources):
            base = _join(base, self._id_of(resource)).partition("#")[0]
        return (resources[0] if resources else self.root), base

    @cached_property
    def _named(self) -> dict[str, Place]:
        """The schemas that have an id or an anchor."""
        named = {"": self.root}
        pending = [(self.root, "")]
        while pending:
            place, base = pending.pop()
            value = place.value
            self._budget.spend(1 + len(value) // 4)
            if name := self._id_of(place):
                uri = _join(base, name)
                named.setdefault(uri, place)
                base = uri.partition("#")[0]

            keys: list[Any] = list(range(len(value)))
            if isinstance(value, Mapping):
                if isinstance(value.get("$anchor"), str):
                    named.setdefault(f"{base}#{value['$anchor']}", place)
                is_map = place.key in _MAPS_OF_SCHEMAS
                keys = [key for key in value if is_map or key not in _DATA_KEYWORDS]
            pending += [(place[k], base) for k in keys if isinstance(value[k], Mapping | list)]
        return named


def pointed_at(reference: object, root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The subschema that a `$ref` such as `#/$defs/a` points at. Any other gives `None`."""
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target = Place(root).follow(reference[1:])
    return target.value if target and isinstance(target.value, Mapping) else None


def _join(base: str, reference: str) -> str:
    try:
        address, fragment = urldefrag(reference)
        address = urljoin(base, address) if address else base
    except ValueError:
        return reference
    return f"{address}#{fragment}" if fragment else address
