"""The protocols' kinds of tool, as the plain functions that a model knows."""

import json
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from xllm.errors import RequestError
from xllm.frontend.text.conversation import MAX_TOOLS
from xllm.outputs import ToolCall
from xllm.server.errors import Json, printable
from xllm.server.protocols.fields import log_ignored

_CALLABLE = ("function", "custom", "namespace")
_HOSTED = (
    "web_search",
    "web_fetch",
    "file_search",
    "code_interpreter",
    "code_execution",
    "image_generation",
    "tool_search",
    "programmatic_tool_calling",
    "advisor",
    "clock",
)
"""How the types start of tools that the provider would run, and that a model can do without."""

_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
"""The parameters of the function that stands for a custom tool, which takes free text."""


@frozen
class Call:
    """A tool call under the names that the client declared."""

    id: str
    name: str
    namespace: str | None
    custom: bool
    input: str
    """A function's arguments in JSON, or a custom tool's text."""


@frozen
class _Declared:
    """How the client declared the tool behind a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolset:
    """A request's tools in the form of chat completions, and the way back for their calls."""

    def __init__(self, schema_key: str = "parameters") -> None:
        self.tools: list[Json] = []
        self._schema_key = schema_key
        self._declared: dict[str, _Declared] = {}
        self._fields: dict[str, str] = {}

    @property
    def origins(self) -> dict[str, str]:
        """The request's own field for each of `tools`, and for its name and its schema."""
        origins = {}
        for index, tool in enumerate(self.tools):
            field = self._fields[tool["function"]["name"]]
            origins[f"tools[{index}]"] = field
            origins[f"tools[{index}].function.name"] = f"{field}.name"
            origins[f"tools[{index}].function.parameters"] = f"{field}.{self._schema_key}"
        return origins

    def add_function(self, function: Any, field: str, namespace: str | None = None) -> None:
        self._add(function, field, namespace, custom=False)

    def add_custom(self, tool: Any, field: str, namespace: str | None = None) -> None:
        """Its grammar is shown to the model, and is not enforced."""
        tool = _object(tool, field)
        form = _object(tool.get("format") or {}, f"{field}.format")
        grammar = _object(form.get("grammar") or form, f"{field}.format.grammar")

        description = str(tool.get("description") or "")
        if definition := grammar.get("definition"):
            syntax = grammar.get("syntax")
            description += f"\n\nThe input must follow this {syntax} grammar:\n{definition}"
        function = {"name": tool.get("name"), "description": description, "parameters": _TEXT_INPUT}
        self._add(function, field, namespace, custom=True)

    def leave_out(self, tool: Json, field: str) -> None:
        """Pass over a hosted tool, and refuse a tool of any other type."""
        kind = tool.get("type")
        if not isinstance(kind, str) or not kind.startswith(_HOSTED):
            raise RequestError(field, f"is of a type that is not supported: {kind!r:.100}")
        log_ignored(f"tools[].type={printable(kind)}")

    def choose(self, choice: str | Json) -> str | Json:
        """OpenAI's `tool_choice` as a mode or a named function. `allowed_tools` drops the rest."""
        if isinstance(choice, str):
            return choice
        if choice.get("type") != "allowed_tools":
            return {"type": "function", "function": {"name": _chosen_name(choice)}}

        allowed = _object(choice.get("allowed_tools") or choice, "tool_choice")
        references = allowed.get("tools")
        if not isinstance(references, list) or len(references) > MAX_TOOLS:
            raise RequestError("tool_choice", f"must list the allowed tools, at most {MAX_TOOLS}")
        self._keep([_object(reference, "tool_choice") for reference in references])
        return str(allowed.get("mode") or "auto")

    def restore(self, call: ToolCall) -> Call:
        """The model's call as one of the tool that it stands for, if the client declared any."""
        declared = self._declared.get(call.name) or _Declared(call.name)
        text = _custom_input(call.arguments) if declared.custom else call.arguments
        return Call(call.id, declared.name, declared.namespace, declared.custom, text)

    def _add(self, function: Any, field: str, namespace: str | None, *, custom: bool) -> None:
        if len(self.tools) == MAX_TOOLS:
            raise RequestError(field, f"is past the limit of {MAX_TOOLS} tools")
        name = _object(function, field).get("name")
        if not isinstance(name, str):
            raise RequestError(field, "must have a name")

        declared = _Declared(name, namespace, custom)
        full_name = function_name(name, namespace)
        if self._declared.setdefault(full_name, declared) != declared:
            raise RequestError(field, "has the name of another tool")
        self._fields[full_name] = field
        self.tools.append({"type": "function", "function": {**function, "name": full_name}})

    def _keep(self, references: list[Mapping[str, Any]]) -> None:
        names = {_chosen_name(each) for each in references if each.get("type") in _CALLABLE}

        def allowed(tool: Json) -> bool:
            name = tool["function"]["name"]
            return name in names or self._declared[name].namespace in names

        self.tools = list(filter(allowed, self.tools))


def function_name(name: Any, namespace: object) -> Any:
    """What the model calls a tool, which may be in a namespace."""
    return f"{namespace}.{name}" if namespace else name


def custom_arguments(text: object) -> str:
    """A custom tool's text, as the arguments of the function that stands for it."""
    return json.dumps({"input": text}, ensure_ascii=False)


def _custom_input(arguments: str) -> str:
    """A model may give the one argument another name, or write an object in place of text."""
    parsed = json.loads(arguments)
    values = [parsed["input"]] if "input" in parsed else list(parsed.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return arguments


def _chosen_name(choice: Mapping[str, Any]) -> str:
    """Chat completions have the name under the tool's type, and responses have it beside."""
    kind = choice.get("type") or "function"
    if kind not in _CALLABLE:
        raise RequestError("tool_choice", f"forces a tool that this server lacks: {kind!r:.100}")
    named = _object(choice.get(kind) or choice, "tool_choice")
    if not isinstance(named.get("name"), str):
        raise RequestError("tool_choice", "must name a tool")
    return str(function_name(named["name"], named.get("namespace")))


def _object(value: object, field: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(field, "must be an object")
    return value
