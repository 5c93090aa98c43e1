"""A protocol's conversation as chat messages, with the way back to the request's own fields."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from attrs import frozen

from xllm.errors import RequestError, renaming_fields
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import ChatOptions
from xllm.params import SamplingParams
from xllm.server.errors import Json
from xllm.server.protocols.base import Served
from xllm.server.protocols.limits import RequestBudget
from xllm.server.protocols.tools import Toolset

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ITEM = re.compile(r"\w+\[\d+](\.(content|tool_calls)\[\d+]|\.function\.\w+)?")


@frozen
class Conversation:
    """All that shapes a chat's prompt, in the frontend's form."""

    messages: list[Json]
    options: ChatOptions
    origins: Mapping[str, str]
    """The request's own field for each message, part, call and tool that has another there."""
    add_special_tokens: bool = False

    def admit(self, served: Served, params: SamplingParams) -> RequestState:
        budget = RequestBudget(params)
        with self._own_fields():
            state = served.input_processor.chat(
                self.messages, params, self.options, add_special_tokens=self.add_special_tokens
            )
        budget.add(state)
        return state

    def tokenize(self, served: Served) -> list[int]:
        with self._own_fields():
            return served.input_processor.tokenize_chat(
                self.messages, self.options, add_special_tokens=self.add_special_tokens
            )

    def _own_fields(self) -> AbstractContextManager[None]:
        def origin(field: str) -> str:
            item = _ITEM.match(field)
            return self.origins.get(item[0], field) if item else field

        return renaming_fields(origin)


class Transcript:
    """Gathers blocks into chat messages, where an assistant's reasoning, text and calls are one.

    Each method takes the field of the request that the block came from.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._origins: dict[str, str] = {}
        self._reasoning: dict[int, list[str]] = defaultdict(list)

    def finish(self, options: ChatOptions, toolset: Toolset) -> Conversation:
        for index, pieces in self._reasoning.items():
            self._messages[index]["reasoning_content"] = "".join(pieces)
        return Conversation(self._messages, options, self._origins | toolset.origins)

    def open(self, role: str, field: str) -> None:
        """Start a message, unless the last one has this role."""
        if not self._messages or self._messages[-1]["role"] != role:
            self._append({"role": role, "content": []}, field)

    def add_part(self, role: str, part: Json, field: str) -> None:
        self.open(role, field)
        self._extend("content", part, field)

    def add_reasoning(self, text: str, field: str) -> None:
        self.open("assistant", field)
        if text:
            self._reasoning[len(self._messages) - 1].append(text)

    def add_call(self, call_id: object, name: object, arguments: object, field: str) -> None:
        self.open("assistant", field)
        function = {"name": name, "arguments": arguments}
        self._extend("tool_calls", {"id": call_id, "type": "function", "function": function}, field)

    def add_result(self, call_id: object, parts: Mapping[str, Json], field: str) -> None:
        """`parts` are by their fields."""
        self._append({"role": "tool", "tool_call_id": call_id, "content": []}, field)
        for part_field, part in parts.items():
            self._extend("content", part, part_field)

    def _append(self, message: Json, field: str) -> None:
        self._origins[f"messages[{len(self._messages)}]"] = field
        self._messages.append(message)

    def _extend(self, key: str, item: Json, field: str) -> None:
        items = self._messages[-1].setdefault(key, [])
        self._origins[f"messages[{len(self._messages) - 1}].{key}[{len(items)}]"] = field
        items.append(item)


def parts_by_field(content: object, field: str) -> Iterator[tuple[str, Json]]:
    """Content that is nothing, a string or a list, as parts with their fields."""
    if isinstance(content, str):
        yield field, text_part(content)
    elif isinstance(content, list):
        for index, part in enumerate(content):
            if not isinstance(part, dict):
                raise RequestError(f"{field}[{index}]", "must be an object")
            yield f"{field}[{index}]", part
    elif content is not None:
        raise RequestError(field, "must be a string or a list of parts")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: object) -> Json:
    return {"type": "image_url", "image_url": url}


def without_billing_header(system: str) -> str:
    """Claude Code's first line differs in each request, which would defeat the prefix cache."""
    return _BILLING_HEADER.sub("", system)
