"""The grammar that forces a model to call a tool."""

import json
from collections.abc import Mapping
from typing import Any

from xllm.errors import RequestError
from xllm.frontend.text.grammar import Grammar
from xllm.frontend.text.json_schema import json_rule
from xllm.frontend.text.tool_arguments import Schema, resolve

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
    for index, function in functions.items():
        rules += _call_rules(index, function)
    if answer is not None:
        starts.append("answer")
        rules.append(f"answer: {json_rule(answer)}")

    field = _field(*functions) if len(functions) == 1 and answer is None else "tools"
    return Grammar(field, "\n".join(["start: " + " | ".join(starts), *rules]))


def _call_rules(index: int, function: Mapping[str, Any]) -> list[str]:
    try:
        arguments = json_rule(_arguments_schema(function.get("parameters")))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(_field(index), f"cannot be enforced: {error}") from error

    # Cut where JSON's lexemes end: the lexer takes the longest, which would rule an answer out.
    lexemes = ["{", '"name"', ": ", json.dumps(function["name"]), ", ", '"arguments"', ": "]
    head = " ".join(map(json.dumps, lexemes))
    return [f'call_{index}: {head} arguments_{index} "}}"', f"arguments_{index}: {arguments}"]


def _field(index: int) -> str:
    return f"tools[{index}].function.parameters"


def _arguments_schema(parameters: Schema | None) -> Schema:
    """The schema of the arguments. Where it simply lists them, the model may not invent more."""
    schema = {**(parameters or {"properties": {}})}

    # pydantic and zod write a named or recursive model as a reference to its definition.
    definition = resolve(schema.get("$ref"), schema)
    if definition is not None and schema.keys() - _ANNOTATIONS == {"$ref"}:
        del schema["$ref"]
        schema = {**definition, **schema}

    if schema.setdefault("type", "object") != "object":
        if "object" not in schema["type"]:
            raise ValueError("its type must be object")
        schema["type"] = "object"

    lists_them = "properties" in schema and not schema.keys() & _COMBINATIONS
    if lists_them and set(schema.get("required") or ()) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)
    return schema
