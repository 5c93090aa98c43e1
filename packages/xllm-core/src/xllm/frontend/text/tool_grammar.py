"""The grammar that forces a model to call a tool."""

import json
import time
from collections.abc import Mapping
from typing import Any

from xllm.errors import RequestError
from xllm.frontend.text.grammar import Grammar
from xllm.frontend.text.json_schema import SchemaError, json_rule, pointed_at
from xllm.frontend.text.tool_arguments import Schema

MAX_SCHEMA_SECONDS = 4.0
"""The CPU time for the schemas of all of a request's tools. Each has limits of its own too."""

_COMBINATIONS = {"allOf", "anyOf", "oneOf", "$ref"}
_ANNOTATIONS = {"$defs", "$schema", "definitions", "description", "title", "type"}


def tool_grammar(
    functions: Mapping[int, Mapping[str, Any]],
    *,
    several_calls: bool,
    answer: Schema | str | None = None,
) -> Grammar:
    """Calls as bare JSON objects, one to a line, or else an answer with this schema.

    `functions` has each function under its index among the request's tools.
    """
    starts = ['call ("\\n" call)*' if several_calls else "call"]
    rules = ["call: " + " | ".join(f"call_{index}" for index in functions)]

    deadline = time.thread_time() + MAX_SCHEMA_SECONDS
    for index, function in functions.items():
        if time.thread_time() > deadline:
            problem = f"their schemas take over {MAX_SCHEMA_SECONDS:g} s to turn into a grammar"
            raise RequestError("tools", problem)
        rules += _call_rules(index, function)

    if answer is not None:
        starts.append("answer")
        rules.append(f"answer: {json_rule(answer)}")
    return Grammar("tools", "\n".join(["start: " + " | ".join(starts), *rules]))


def _call_rules(index: int, function: Mapping[str, Any]) -> list[str]:
    try:
        arguments = json_rule(_arguments_schema(function.get("parameters")))
    except SchemaError as error:
        field = f"tools[{index}].function.parameters"
        raise RequestError(field, f"cannot be enforced: {error}") from error

    # Cut where JSON's lexemes end: the lexer takes the longest, which would rule an answer out.
    lexemes = ["{", '"name"', ": ", json.dumps(function["name"]), ", ", '"arguments"', ": "]
    head = " ".join(map(json.dumps, lexemes))
    return [f'call_{index}: {head} arguments_{index} "}}"', f"arguments_{index}: {arguments}"]


def _arguments_schema(parameters: object) -> Schema:
    """The schema of the arguments. Where it simply lists them, the model may not invent more."""
    parameters = parameters or {"properties": {}}
    if not isinstance(parameters, Mapping):
        raise SchemaError("#", "must be an object")
    schema = dict(parameters)

    # pydantic and zod write a named or recursive model as a reference to its definition.
    definition = pointed_at(schema.get("$ref"), schema)
    if definition is not None and schema.keys() - _ANNOTATIONS == {"$ref"}:
        del schema["$ref"]
        schema = {**definition, **schema}

    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise SchemaError("#/type", "must be object")
    schema["type"] = "object"

    if _lists_arguments(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _lists_arguments(schema: Schema) -> bool:
    """Whether `properties` has every argument that the schema speaks of."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list | tuple):
        return False
    if schema.keys() & _COMBINATIONS:
        return False
    return all(isinstance(name, str) and name in properties for name in required)
