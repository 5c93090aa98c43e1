"""Reads messages and tools in OpenAI's form: checked, escaped, and each content one string."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, frozen

from xllm.errors import RequestError
from xllm.frontend.images import ImageSource, Source
from xllm.frontend.text.chat_template import image_mark
from xllm.frontend.text.escaping import TemplateInput
from xllm.frontend.text.tokenizer import Message
from xllm.frontend.text.tool_formats import to_json

MAX_TOOLS = 512
IMAGE_LEFT_OUT = "(An image was left out here, because this model reads only text.)"

_ROLES = {"developer": "system", "function": "tool"}
_MAX_PARSED_ARGUMENTS = 2**20  # characters; parsing more would hold the GIL for too long


@frozen(kw_only=True)
class ChatOptions:
    """What shapes a chat's prompt besides its messages."""

    tools: Sequence[Mapping[str, Any]] | None = None
    """Each is `{"type": "function", "function": {"name", "description", "parameters"}}`."""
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
        """The functions that the model may call."""
        tools = self.tools or ()
        if len(tools) > MAX_TOOLS:
            raise RequestError("tools", f"has {len(tools)} entries; the limit is {MAX_TOOLS}")
        functions = [_callable_function(tool, f"tools[{i}]") for i, tool in enumerate(tools)]

        choice = self.tool_choice
        if isinstance(choice, Mapping):
            name = _callable_function(choice, "tool_choice")["name"]
            functions = [function for function in functions if function["name"] == name]
        elif choice not in ("auto", "none", "required"):
            raise RequestError("tool_choice", "must be auto, none, required or a named function")

        if self.forced and not functions:
            raise RequestError("tool_choice", "asks for a tool that is not in tools")
        return [] if choice == "none" else functions


def _function(holder: object, field: str) -> Mapping[str, Any]:
    function = holder.get("function") if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(field, "must be of type function")
    return function


def _callable_function(holder: object, field: str) -> Mapping[str, Any]:
    function = _function(holder, field)
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII):
        problem = "must be 1 to 128 letters, digits, dots, dashes or underscores"
        raise RequestError(f"{field}.function.name", problem)
    return function


def text_of(content: object, field: str, kinds: Sequence[str] = ("text",)) -> str:
    """The text of content that is a string, nothing, or a list of text parts of these types."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(field, "must be a string or a list of parts")

    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in kinds or not isinstance(part.get("text"), str):
            problem = f"a part of type {kind!r} is not supported here, or lacks its text"
            raise RequestError(field, problem)
    return "\n".join(part["text"] for part in content)


@frozen(kw_only=True)
class MessageReader:
    """Reads the messages of one request, and gathers their images."""

    escape: TemplateInput
    reasoning_markers: frozenset[str]
    """The control tokens that an assistant's content may hold."""
    text_arguments: bool
    takes_images: bool
    images: list[ImageSource] = Factory(list)

    def read(self, message: object, field: str) -> Message:
        """A copy with no nulls, and no role that only OpenAI has."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(field, "must be a mapping with a role and a content")
        given_role: str = message["role"]
        role = _ROLES.get(given_role, given_role)
        self.escape.check_role(role, f"{field}.role")
        calls = message.get("tool_calls") or ()
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{field}.tool_calls", "must be a list")

        plain = {
            self.escape.text(str(key), field): self.escape.data(value, field)
            for key, value in {**message, "role": role}.items()
            if value is not None and key not in ("content", "tool_calls")
        }
        plain["content"] = self._content(message.get("content"), role, f"{field}.content")
        if calls:
            plain["tool_calls"] = [
                self._call(call, f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)
            ]
        return plain

    def _content(self, content: object, role: str, field: str) -> str:
        allowed = self.reasoning_markers if role == "assistant" else frozenset()
        if isinstance(content, list) and any(map(_is_image, content)):
            if self.takes_images:
                return self._with_images(content, field, allowed)
            content = _without_images(content, role, field)
        return self.escape.text(text_of(content, field), field, allowed)

    def _with_images(self, parts: list[Any], field: str, allowed: frozenset[str]) -> str:
        pieces = []
        texts: list[str] = []  # since the last image; a token may be split over them
        for i, part in enumerate(parts):
            if _is_image(part):
                pieces.append(self.escape.text("".join(texts), field, allowed))
                texts.clear()
                pieces.append(image_mark(len(self.images)))
                self.images.append(_image_source(part, f"{field}[{i}]"))
            else:
                texts.append(text_of([part], field))
        pieces.append(self.escape.text("".join(texts), field, allowed))
        return "".join(pieces)

    def _call(self, call: Any, field: str) -> Mapping[str, Any]:
        """A past call. It was a model that wrote its name and arguments, so any will do."""
        function = _function(call, field)
        name = str(function.get("name") or "")
        without_arguments = {**call, "function": {**function, "name": name, "arguments": None}}

        plain: dict[str, Any] = self.escape.data(without_arguments, field)
        plain.setdefault("type", "function")
        plain["function"]["arguments"] = self._arguments(function.get("arguments") or "{}", field)
        return plain

    def _arguments(self, arguments: object, field: str) -> object:
        if not isinstance(arguments, str):
            data = self.escape.data(arguments, field)
            return to_json(data) if self.text_arguments else data
        if not self.text_arguments and len(arguments) <= _MAX_PARSED_ARGUMENTS:
            with suppress(ValueError, RecursionError):  # what is cut short or unusable stays text
                return self.escape.data(json.loads(arguments), field)
        return self.escape.text(arguments, field)


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def _without_images(parts: list[Any], role: str, field: str) -> list[Any]:
    """A tool's image becomes a note: it stays in the history, so a refusal would stop an agent."""
    if role != "tool":
        index = next(i for i, part in enumerate(parts) if _is_image(part))
        raise RequestError(f"{field}[{index}]", "is an image, and this model reads only text")
    note = {"type": "text", "text": IMAGE_LEFT_OUT}
    return [note if _is_image(part) else part for part in parts]


def _image_source(part: Mapping[str, Any], field: str) -> ImageSource:
    source = part.get(part["type"]) or part.get("url")
    if isinstance(source, Mapping):
        source = source.get("url")
    if not isinstance(source, Source):
        raise RequestError(field, "must hold the URL of an image")
    return ImageSource(field, source)
