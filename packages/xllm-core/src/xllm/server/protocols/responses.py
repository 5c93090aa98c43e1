"""`/v1/responses`, without stored state."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import MAX_TOOLS, ChatOptions, text_of
from xllm.outputs import Logprobs
from xllm.server.errors import ApiError, Json, to_json
from xllm.server.protocols.base import SamplingBody, Served
from xllm.server.protocols.blocks import Block, BlocksReply
from xllm.server.protocols.fields import Fields, at_most
from xllm.server.protocols.limits import MAX_MESSAGES
from xllm.server.protocols.openai import LogprobsFormatter, ResponseFormat, effort_variables
from xllm.server.protocols.tools import Call, Toolset, custom_arguments, function_name
from xllm.server.protocols.transcript import (
    Conversation,
    Transcript,
    image_part,
    parts_by_field,
    text_part,
    without_billing_header,
)

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")
_PART_KEYS = ("type", "text", "image_url", "refusal", "annotations", "logprobs")
_FUNCTION_KEYS = ("name", "description", "parameters")
_MAX_NAMESPACE_LENGTH = 126  # with a dot and a letter, the longest name of a function
_MAX_INCLUDES = 100
_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "tool_choice",
    "tools",
)


class TextConfig(Fields):
    """The reply's format."""

    format: ResponseFormat = ResponseFormat(type="text")


class Reasoning(Fields):
    """How much the model reasons. The reasoning itself is returned, in place of a summary."""

    effort: str | None = None


class ResponsesBody(SamplingBody):
    """A request for a response."""

    spellings = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "logprobs": "top_logprobs",
        "json_schema": "text.format",
    }
    nested = {
        "input": (
            *("type", "id", "status", "role", "content", "summary", "tools"),
            *("call_id", "name", "namespace", "arguments", "input", "output"),
        ),
        "content": _PART_KEYS,
        "output": _PART_KEYS,
        "tools": ("type", *_FUNCTION_KEYS, "format", "tools"),
        "tool_choice": ("type", "name", "namespace", "mode", "tools"),
    }

    input: str | Annotated[list[Json], at_most(MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[list[Json], at_most(MAX_TOOLS)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], at_most(_MAX_INCLUDES)] = []
    top_logprobs: int = 0
    metadata: Json | None = None
    chat_template_kwargs: Json = {}

    def reply(self, served: Served, request_id: str) -> "ResponsesReply":
        for name in _ECHOED:
            try:
                to_json(getattr(self, name))
            except ValueError:
                raise RequestError(name, "holds a number that is not finite") from None

        wants_logprobs = self.top_logprobs or _INCLUDE_LOGPROBS in self.include
        params = self.params(
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if wants_logprobs else None,
            json_schema=self.text.format.to_schema(),
        )

        toolset = Toolset()
        _add_tools(toolset, self.tools, "tools")
        state = self._conversation(toolset).admit(served, params)
        return ResponsesReply(request_id, served, state, self, toolset)

    def _conversation(self, toolset: Toolset) -> Conversation:
        """The input may bring more tools, which are added to `toolset`."""
        transcript = Transcript()
        if instructions := without_billing_header(self.instructions or ""):
            transcript.add_part("system", text_part(instructions), "instructions")
        if isinstance(self.input, str):
            transcript.add_part("user", text_part(self.input), "input")
        else:
            for index, item in enumerate(self.input):
                _add_item(transcript, toolset, item, f"input[{index}]")

        choice = toolset.choose(self.tool_choice)
        variables = effort_variables(self.reasoning.effort) | self.chat_template_kwargs
        options = ChatOptions(
            tools=toolset.tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=variables,
        )
        return transcript.finish(options, toolset)


def _add_tools(toolset: Toolset, tools: object, field: str, namespace: str | None = None) -> None:
    if not isinstance(tools, list):
        raise RequestError(field, "must be a list of tools")

    for tool_field, tool in parts_by_field(tools, field):
        match tool.get("type"):
            case "function":
                function = {key: tool[key] for key in _FUNCTION_KEYS if tool.get(key) is not None}
                toolset.add_function(function, tool_field, namespace)
            case "custom":
                toolset.add_custom(tool, tool_field, namespace)
            case "namespace" if namespace is None:
                _add_namespace(toolset, tool, tool_field)
            case _:
                toolset.leave_out(tool, tool_field)


def _add_namespace(toolset: Toolset, namespace: Json, field: str) -> None:
    """Templates know no namespaces, so its description goes before that of its first tool."""
    name = namespace.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAMESPACE_LENGTH:
        raise RequestError(f"{field}.name", f"must have 1 to {_MAX_NAMESPACE_LENGTH} characters")

    first = len(toolset.tools)
    _add_tools(toolset, namespace.get("tools"), f"{field}.tools", name)
    if namespace.get("description") and len(toolset.tools) > first:
        function = toolset.tools[first]["function"]
        own = function.get("description", "")
        function["description"] = f"{name}: {namespace['description']}\n\n{own}"


def _add_item(transcript: Transcript, toolset: Toolset, item: Json, field: str) -> None:
    call_id = item.get("call_id")
    name = function_name(item.get("name"), item.get("namespace"))
    match item.get("type") or "message":
        case "message":
            _add_message(transcript, item, field)
        case "function_call":
            transcript.add_call(call_id, name, item.get("arguments"), field)
        case "custom_tool_call":
            transcript.add_call(call_id, name, custom_arguments(item.get("input")), field)
        case "function_call_output" | "custom_tool_call_output":
            transcript.add_result(call_id, _parts(item.get("output"), f"{field}.output"), field)
        case "reasoning":
            text = text_of(item.get("content"), f"{field}.content", _TEXT_PARTS)
            transcript.add_reasoning(text, field)
        case "additional_tools":
            _add_tools(toolset, item.get("tools"), f"{field}.tools")
        case "web_search_call":  # made by another provider, and without its results
            pass
        case kind:
            raise RequestError(field, f"is of a type that is not supported: {kind!r:.100}")


def _add_message(transcript: Transcript, message: Json, field: str) -> None:
    role = message.get("role") or "user"
    if role not in _ROLES:
        raise RequestError(f"{field}.role", "must be user, assistant, system or developer")
    if message.get("content") is None:
        raise RequestError(f"{field}.content", "is missing")

    transcript.open(role, field)
    for part_field, part in _parts(message["content"], f"{field}.content").items():
        transcript.add_part(role, part, part_field)


def _parts(content: object, field: str) -> dict[str, Json]:
    return {where: _part(part, where) for where, part in parts_by_field(content, field)}


def _part(part: Json, field: str) -> Json:
    match part:
        case {"type": "input_image"}:
            return image_part(part.get("image_url"))
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case _:
            return text_part(text_of([part], field, _TEXT_PARTS))


class ResponsesReply(BlocksReply):
    """A response, whose output has an item for each block."""

    def __init__(
        self,
        request_id: str,
        served: Served,
        state: RequestState,
        body: ResponsesBody,
        toolset: Toolset,
    ) -> None:
        super().__init__(f"resp_{request_id}", served.name, state, toolset)
        self._request_id = request_id
        self._body = body
        self._formatter = LogprobsFormatter(served.input_processor.tokenizer)
        self._numbers = itertools.count()

    def frames(self, events: Iterable[Json]) -> str:
        return super().frames({**event, "sequence_number": next(self._numbers)} for event in events)

    def describe_logprobs(self, entries: list[Logprobs]) -> list[Json]:
        return self._formatter.format(entries)

    def begin(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response("in_progress")}

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._event("content_part.added", block, part=_output_part(block))

    def grow(self, block: Block, text: str, logprobs: list[Json]) -> Json:
        scores = {"logprobs": logprobs} if block.kind == "text" else {}
        return self._event(f"{_names(block).stream}.delta", block, delta=text, **scores)

    def close(self, block: Block) -> Iterator[Json]:
        done = f"{_names(block).stream}.done"
        if block.call:
            yield self._event(done, block, name=block.call.name, **_call_input(block))
        else:
            scores = {"logprobs": block.logprobs} if block.kind == "text" else {}
            yield self._event(done, block, text=block.text, **scores)
            yield self._event("content_part.done", block, part=_output_part(block))

        item = self._finished_item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def closing(self) -> Iterator[Json]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def failure(self, error: ApiError, path: str) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"  # not worth a retry
        problem = {"code": code, "message": error.message}
        response = {**self._response("failed"), "error": problem}
        return {"type": "response.failed", "response": response}

    def whole(self) -> Json:
        cut_short = self.choice.finish_reason == "length"
        return {
            **self._response("incomplete" if cut_short else "completed"),
            "output": list(map(self._finished_item, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self.usage
        cache = {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": usage.num_prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": usage.num_generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.choice.num_reasoning_tokens},
            "total_tokens": usage.num_total_tokens,
        }

    def _response(self, status: str) -> Json:
        params = self.states[0].request.params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **{name: getattr(self._body, name) for name in _ECHOED},
        }

    def _event(self, kind: str, block: Block, **fields: Any) -> Json:
        where = {"item_id": self._item_id(block), "output_index": block.index}
        if not block.call:
            where["content_index"] = 0
        return {"type": f"response.{kind}", **where, **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_names(block).id_prefix}_{self._request_id}_{block.index}"

    def _finished_item(self, block: Block) -> Json:
        return self._item(block, "incomplete" if block.cut_short else "completed")

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "type": _names(block).item, "status": status}
        if block.call:
            return item | _callee(block.call) | _call_input(block)

        content = [_output_part(block)] if block.text else []
        if block.kind == "reasoning":
            return {**item, "summary": [], "content": content}
        return {**item, "role": "assistant", "content": content}


class _Names(NamedTuple):
    """What the protocol calls a kind of block."""

    item: str
    stream: str
    id_prefix: str


_NAMES = {
    "text": _Names("message", "output_text", "msg"),
    "reasoning": _Names("reasoning", "reasoning_text", "rs"),
    "call": _Names("function_call", "function_call_arguments", "fc"),
    "custom": _Names("custom_tool_call", "custom_tool_call_input", "ctc"),
}


def _names(block: Block) -> _Names:
    return _NAMES["custom" if block.call and block.call.custom else block.kind]


def _callee(call: Call) -> Json:
    callee = {"call_id": call.id, "name": call.name}
    return {**callee, "namespace": call.namespace} if call.namespace else callee


def _call_input(block: Block) -> Json:
    key = "input" if block.call and block.call.custom else "arguments"
    return {key: block.text}


def _output_part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = list(block.logprobs)  # the block's own list goes on growing
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
