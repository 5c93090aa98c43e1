"""Messages and tools in OpenAI's form, made into what a model's chat template can take."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, frozen

from xllm.errors import RequestError
from xllm.frontend.images import Source
from xllm.frontend.text.tokenizer import Message, Tokenizer
from xllm.frontend.text.tool_formats import HERMES, ToolFormat

MAX_TOOLS = 512
_IMAGE = "\udfff"  # no valid text holds it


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
    images: list[tuple[str, Source]] | None = None,
) -> str:
    """The prompt. `form` is the model's own; what its template cannot say about tools is said in plain messages.

    For a model that takes images, `images` is a list, to which each is added with its field.
    """
    if not messages:
        raise RequestError("messages", "is empty")
    plain = [_plain(message, f"messages[{i}]", form, images) for i, message in enumerate(messages)]
    if form is None or "tool_calls" not in tokenizer.chat_template:
        plain = _spell_out_calls(plain, form or HERMES)
    tools = [{"type": "function", "function": function} for function in functions]
    if tools and (form is None or not re.search(r"\btools\b", tokenizer.chat_template)):
        plain, tools = _describe_tools(plain, functions, form or HERMES), []
    if images is not None:
        plain = [{**message, "content": _parts(message["content"])} for message in plain]
    return tokenizer.render_chat(plain, tools or None, variables or {})


def _function(holder: object, field: str) -> Mapping[str, Any]:
    function = holder.get("function") if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(field, "must be of type function")
    if not isinstance(function.get("name"), str) or not re.fullmatch(
        r"[\w.-]{1,128}", function["name"], re.ASCII
    ):
        raise RequestError(
            f"{field}.function.name",
            "must be 1 to 128 letters, digits, dots, dashes or underscores",
        )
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
            raise RequestError(
                field, f"a part of type {kind!r} is not supported here, or lacks its text"
            )
    return "\n".join(part["text"] for part in content)


def _content(content: object, field: str, images: list[tuple[str, Source]] | None) -> str:
    """As one string, with a mark for each image."""
    if images is None or not isinstance(content, list) or not any(map(_is_image, content)):
        return _unmarked(text_of(content, field), field)
    text = ""
    for i, part in enumerate(content):
        if not _is_image(part):
            text += _unmarked(text_of([part], field), field)
            continue
        source = part.get(part["type"]) or part.get("url")
        source = source.get("url") if isinstance(source, Mapping) else source
        if not isinstance(source, Source):
            raise RequestError(f"{field}[{i}]", "must hold the URL of an image")
        images.append((f"{field}[{i}]", source))
        text += _IMAGE
    return text


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def _unmarked(text: str, field: str) -> str:
    if _IMAGE in text:
        raise RequestError(field, "is not valid Unicode: it has a lone surrogate")
    return text


def _parts(content: str) -> list[dict[str, str]]:
    pieces = re.split(f"({_IMAGE})", content)
    parts = [
        {"type": "image"} if piece == _IMAGE else {"type": "text", "text": piece}
        for piece in pieces
        if piece
    ]
    return parts or [{"type": "text", "text": ""}]


def _plain(
    message: Message, field: str, form: ToolFormat | None, images: list[tuple[str, Source]] | None
) -> dict[str, Any]:
    """Its content one string, no nulls, and no role that only OpenAI has."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(field, "must be a mapping with a role and a content")
    plain = {
        key: value for key, value in message.items() if value is not None and key != "tool_calls"
    }
    plain["role"] = {"developer": "system", "function": "tool"}.get(
        message["role"], message["role"]
    )
    plain["content"] = _content(message.get("content"), f"{field}.content", images)
    for i, call in enumerate(message.get("tool_calls") or ()):
        function = _function(call, f"{field}.tool_calls[{i}]")
        arguments = function.get("arguments") or "{}"
        if isinstance(arguments, str) and not (form and form.text_arguments):
            with suppress(ValueError, RecursionError):  # a call that was cut short stays text
                arguments = json.loads(arguments)
        plain.setdefault("tool_calls", []).append(
            {**call, "function": {**function, "arguments": arguments}}
        )
    return plain


def _spell_out_calls(messages: list[dict[str, Any]], form: ToolFormat) -> list[dict[str, Any]]:
    spelled: list[dict[str, Any]] = []
    for i, message in enumerate(messages):
        lines = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            lines.append(
                form.call.format(
                    name=name,
                    arguments=arguments if isinstance(arguments, str) else _json(arguments),
                )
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
    listing, example = (
        "\n".join(map(_json, functions)),
        form.call.format(name="NAME", arguments="{...}"),
    )
    text = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
