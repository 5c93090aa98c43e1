"""The grammar that forces a model to call a tool."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xllm.errors import RequestError, describe
from xllm.frontend.text.grammar import Grammar
from xllm.frontend.text.json_schema import json_rule


def tool_grammar(
    functions: Sequence[Mapping[str, Any]], several: bool, answer: Mapping[str, Any] | str | None
) -> Grammar:
    """Calls as bare JSON objects, one to a line; or else, if there is one, an answer with this schema."""
    rules = [
        "start: call"
        + (' ("\\n" call)*' if several else "")
        + (" | answer" if answer is not None else ""),
        "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
    ]
    try:
        for i, function in enumerate(functions):
            # Cut where JSON's lexemes end: the lexer takes the longest, which would rule the answer out.
            pieces = ["{", '"name"', ": ", json.dumps(function["name"]), ", ", '"arguments"', ": "]
            head = " ".join(map(json.dumps, pieces))
            rules += [
                f'call_{i}: {head} arguments_{i} "}}"',
                f"arguments_{i}: {json_rule(_arguments(function))}",
            ]
        if answer is not None:
            rules.append(f"answer: {json_rule(answer)}")
    except (TypeError, ValueError) as error:
        raise RequestError("tools", f"does not compile: {describe(error)}") from error
    return Grammar("tools", "\n".join(rules))


def _arguments(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """The schema of the arguments. Where it simply lists them, the model may not invent more."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    plain = not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"} and "properties" in schema
    if plain and set(schema.get("required") or ()) <= set(schema["properties"]):
        schema.setdefault("additionalProperties", False)
    return schema
