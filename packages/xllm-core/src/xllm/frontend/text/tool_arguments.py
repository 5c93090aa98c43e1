"""The values in a tool call: strict JSON, and plain text that a schema gives a type."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from xllm.frontend.text.json_schema import pointed_at

Schema = Mapping[str, Any]

MAX_DEPTH = 100
"""Of nested arrays and objects. Clients' JSON parsers give up not far beyond."""

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def load_json(text: str) -> Any:
    """Parse JSON whose strings may hold raw control characters, such as line breaks.

    Raises `ValueError` for a value that could not be sent on as JSON.
    """
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if _depth(value) > MAX_DEPTH:
        raise ValueError("is nested too deeply")
    dump_json(value).encode()  # raises on NaN, infinity and lone surrogates
    return value


def load_word(text: str) -> Any:
    """As `load_json`, which also takes Python's words, since templates print them."""
    return load_json(_PYTHON_WORDS.get(text, text))


def dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


class Parameters:
    """A tool's parameters, for formats that write the number 3 and the string "3" alike.

    The schema is the client's and has not been validated. What makes no sense in it is passed over.
    """

    def __init__(self, schema: object) -> None:
        self._root: Schema = schema if isinstance(schema, Mapping) else {}
        self._objects = list(self._branches([self._root]))

    def __contains__(self, key: str) -> bool:
        return bool(self._declared(key))

    def convert(self, key: str, text: str) -> Any:
        """The value of a parameter. Text that is no other kind of value stays a string."""
        types = self._types(key)
        if types == {"string"}:
            return text

        try:
            value = load_word(text.strip())
        except ValueError:
            return text

        fits = bool(types & _JSON_TYPES[type(value)])
        if isinstance(value, str) or ("string" in types and not fits):
            return text
        return value

    def _declared(self, key: str) -> list[object]:
        listings = (each.get("properties") for each in self._objects)
        return [each[key] for each in listings if isinstance(each, Mapping) and key in each]

    def _types(self, key: str) -> set[str]:
        """The JSON types that the schema names for a parameter."""
        unlisted = [each.get("additionalProperties") for each in self._objects]
        types: set[str] = set()
        for branch in self._branches(self._declared(key) or unlisted):
            named = branch.get("type")
            types.update(name for name in [named, *_listed(named)] if isinstance(name, str))
            if branch.get("nullable"):
                types.add("null")

            constants = [branch["const"]] if "const" in branch else _listed(branch.get("enum"))
            for constant in constants:
                types.update(_JSON_TYPES.get(type(constant), ()))
        return types

    def _branches(self, schemas: list[Any]) -> Iterator[Schema]:
        """These schemas, and all that they refer to or combine, once each."""
        pending = list(schemas)
        seen = set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, Mapping) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema

            pending.append(pointed_at(schema.get("$ref"), self._root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += _listed(schema.get(keyword))


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _depth(value: object) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth
