"""Messages and tools in OpenAI's form, made into what a model's chat template can take."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, frozen

from xllm.errors import RequestError
from xllm.text.tokenizer import Message, Tokenizer
from xllm.text.tool_formats import HERMES, ToolFormat

MAX_TOOLS = 512


@frozen(kw_only=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] | None = None
    """Each is `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""
    tool_choice: str | Mapping[str, Any] = "auto"
    """`auto`, `none`, `required`, or `{"type": "function", "function": {"name": ...}}`."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = Factory(dict)

    @property
    def forced(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def several_calls(self) -> bool:
        return self.parallel_tool_calls and isinstance(self.tool_choice, str)

    def functions(self) -> list[Mapping[str, Any]]:
        """Those that the model may call."""
        tools, choice = self.tools or (), self.tool_choice
        if len(tools) > MAX_TOOLS:
            raise RequestError("tools", f"has {len(tools)} entries; the limit is {MAX_TOOLS}")
        functions = [_function(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
        if isinstance(choice, Mapping):
            name = _function(choice, "tool_choice")["name"]
            functions = [function for function in functions if function["name"] == name]
        elif choice not in ("auto", "none", "required"):
            raise RequestError("tool_choice", "must be auto, none, required or a named function")
        if self.forced and not functions:
            raise RequestError("tool_choice", "asks for a tool that is not in tools")
        return [] if choice == "none" else functions


def render(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    functions: list[Mapping[str, Any]],
    form: ToolFormat | None,
    variables: Mapping[str, Any] | None,
) -> str:
    """The prompt. `form` is the model's own; what its template cannot say about tools is said in plain messages."""
    if not messages:
        raise RequestError("messages", "is empty")
    plain = [_plain(message, f"messages[{i}]", form) for i, message in enumerate(messages)]
    if form is None or "tool_calls" not in tokenizer.chat_template:
        plain = _spell_out_calls(plain, form or HERMES)
    tools = [{"type": "function", "function": function} for function in functions]
    if tools and (form is None or not re.search(r"\btools\b", tokenizer.chat_template)):
        plain, tools = _describe_tools(plain, functions, form or HERMES), []
    return tokenizer.render_chat(plain, tools or None, variables or {})


def _function(holder: object, field: str) -> Mapping[str, Any]:
    function = holder.get("function") if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(field, "must be of type function")
    if not isinstance(function.get("name"), str) or not re.fullmatch(r"[\w.-]{1,128}", function["name"], re.ASCII):
        raise RequestError(f"{field}.function.name", "must be 1 to 128 letters, digits, dots, dashes or underscores")
    return function


def text_of(content: object, field: str, kinds: Sequence[str] = ("text",)) -> str:
    """Content that is a string, nothing, or a list of text parts of these types."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of parts")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in kinds or not isinstance(part.get("text"), str):
            raise RequestError(field, f"this model takes only parts with text, not this one of type {kind!r}")
    return "\n".join(part["text"] for part in content)


def _plain(message: Message, field: str, form: ToolFormat | None) -> dict[str, Any]:
    """Its content one string, no nulls, and no role that only OpenAI has."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(field, "must be a mapping with a role and a content")
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    plain["role"] = {"developer": "system", "function": "tool"}.get(message["role"], message["role"])
    plain["content"] = text_of(message.get("content"), f"{field}.content")
    for i, call in enumerate(message.get("tool_calls") or ()):
        function = _function(call, f"{field}.tool_calls[{i}]")
        arguments = function.get("arguments") or "{}"
        if isinstance(arguments, str) and not (form and form.text_arguments):
            with suppress(ValueError, RecursionError):  # a call that was cut short stays text
                arguments = json.loads(arguments)
        plain.setdefault("tool_calls", []).append({**call, "function": {**function, "arguments": arguments}})
    return plain


def _spell_out_calls(messages: list[dict[str, Any]], form: ToolFormat) -> list[dict[str, Any]]:
    spelled: list[dict[str, Any]] = []
    for i, message in enumerate(messages):
        lines = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            lines.append(
                form.call.format(name=name, arguments=arguments if isinstance(arguments, str) else _json(arguments))
            )
        if message["role"] != "tool":
            spelled.append({**message, "content": "\n".join(lines)})
            continue
        response = f"<tool_response>\n{message['content']}\n</tool_response>"
        if i and messages[i - 1]["role"] == "tool":  # many templates insist that turns alternate
            spelled[-1]["content"] += f"\n{response}"
        else:
            spelled.append({"role": "user", "content": response})
    return spelled


def _describe_tools(
    messages: list[dict[str, Any]], functions: list[Mapping[str, Any]], form: ToolFormat
) -> list[dict[str, Any]]:
    listing, example = "\n".join(map(_json, functions)), form.call.format(name="NAME", arguments="{...}")
    text = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
