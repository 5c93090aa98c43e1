"""Anthropic's `/v1/messages`, and its token counting."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import MAX_TOOLS, ChatOptions, text_of
from xllm.params import MAX_STOP_STRINGS
from xllm.server.errors import Json
from xllm.server.protocols.base import ModelBody, SamplingBody, Served
from xllm.server.protocols.blocks import Block, BlocksReply
from xllm.server.protocols.fields import Fields, at_most
from xllm.server.protocols.limits import MAX_MESSAGES
from xllm.server.protocols.openai import ResponseFormat, effort_variables
from xllm.server.protocols.tools import Toolset
from xllm.server.protocols.transcript import (
    Conversation,
    Transcript,
    image_part,
    parts_by_field,
    text_part,
    without_billing_header,
)
from xllm.server.protocols.unsupported import PROMPT

Content = str | Annotated[list[Json], at_most(MAX_MESSAGES)]

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Turn(Fields):
    """One message."""

    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(Fields):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    """Whether the model reasons, and for how many tokens at most."""

    type: str = "enabled"
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(Fields):
    """The reasoning effort and the reply's format."""

    effort: str | None = None
    format: ResponseFormat | None = None


class Thread(Fields):
    """A conversation for the server to hold. None is held, so the SDK is told to send it again."""

    type: Literal["create", "continue"] = "create"
    previous_message_id: str | None = None


class CountBody(ModelBody):
    """All that shapes the prompt."""

    unsupported = PROMPT
    nested = {
        "messages": (),
        "system": ("type", "text"),
        "content": (
            *("type", "text", "source", "thinking", "signature", "data"),
            *("id", "name", "input", "tool_use_id", "content", "is_error", "tool_name"),
        ),
        "source": ("type", "media_type", "data", "url"),
        "tools": ("type", "name", "description", "input_schema"),
    }

    messages: Annotated[list[Turn], at_most(MAX_MESSAGES), Field(min_length=1)]
    system: Content = ""
    tools: Annotated[list[Json], at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}
    thread: Thread = Thread()

    def check(self, served: Served) -> None:
        super().check(served)
        if self.thread.type == "continue":
            problem = "is not stored; send the whole conversation in messages"
            raise RequestError("thread", problem, "thread_not_found")

    def count(self, served: Served) -> Json:
        self.check(served)
        return {"input_tokens": len(self.conversation(self.toolset()).tokenize(served))}

    def toolset(self) -> Toolset:
        toolset = Toolset(schema_key="input_schema")
        for index, tool in enumerate(self.tools):
            field = f"tools[{index}]"
            if tool.get("type") in (None, "custom"):
                function = {
                    "name": tool.get("name"),
                    "description": tool.get("description", ""),
                    "parameters": tool.get("input_schema"),
                }
                toolset.add_function(function, field)
            elif self.tool_choice.type == "tool" and self.tool_choice.name == tool.get("name"):
                raise RequestError("tool_choice", f"forces {field}, which this server lacks")
            else:
                toolset.leave_out(tool, field)
        return toolset

    def conversation(self, toolset: Toolset) -> Conversation:
        transcript = self._transcript()

        variables = effort_variables(self.output_config.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self._prefilled():
            variables["continue_final_message"] = True

        options = ChatOptions(
            tools=toolset.tools,
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=variables | self.chat_template_kwargs,
        )
        return transcript.finish(options, toolset)

    def _prefilled(self) -> bool:
        """Whether the reply continues the last message."""
        return self.messages[-1].role == "assistant" and bool(self.messages[-1].content)

    def _transcript(self) -> Transcript:
        transcript = Transcript()
        if system := without_billing_header(text_of(self.system, "system")):
            transcript.add_part("system", text_part(system), "system")

        for index, turn in enumerate(self.messages):
            field = f"messages[{index}]"
            if turn.role == "assistant" and not turn.content:  # a reply can be empty
                if turn is not self.messages[-1]:
                    transcript.open("assistant", field)
                continue
            for block_field, block in parts_by_field(turn.content, f"{field}.content"):
                _add_block(transcript, turn.role, block, block_field)
        return transcript


class MessagesBody(SamplingBody, CountBody):
    """A request for a message."""

    spellings = {"stop": "stop_sequences", "json_schema": "output_config.format"}

    max_tokens: int
    stop_sequences: Annotated[list[str], at_most(MAX_STOP_STRINGS)] = []
    output_format: ResponseFormat | None = None
    """The older place of `output_config.format`."""

    def reply(self, served: Served, request_id: str) -> "MessagesReply":
        form = self.output_config.format or self.output_format
        budget = self.thinking.budget_tokens if self.thinking else None
        params = self.params(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=form.to_schema() if form else None,
            thinking_token_budget=self.thinking_token_budget if budget is None else budget,
        )

        toolset = self.toolset()
        state = self.conversation(toolset).admit(served, params)
        return MessagesReply(f"msg_{request_id}", served.name, state, toolset)


def _add_block(transcript: Transcript, role: str, block: Json, field: str) -> None:
    match block.get("type"):
        case "tool_use":
            transcript.add_call(block.get("id"), block.get("name"), block.get("input"), field)
        case "tool_result":
            transcript.add_result(block.get("tool_use_id"), _result_parts(block, field), field)
        case "thinking":
            transcript.add_reasoning(text_of(block.get("thinking"), field), field)
        case "redacted_thinking":  # only its maker can read it
            pass
        case _:
            transcript.add_part(role, _part(block, field), field)


def _result_parts(result: Json, field: str) -> dict[str, Json]:
    blocks = parts_by_field(result.get("content"), f"{field}.content")
    parts = {where: _part(block, where) for where, block in blocks}
    if not result.get("is_error"):
        return parts

    first = next(iter(parts.values()), {})
    if "text" not in first:
        return {field: text_part("Error: "), **parts}
    first["text"] = f"Error: {first['text']}"
    return parts


def _part(block: Json, field: str) -> Json:
    match block:
        case {"type": "image", "source": dict(source)}:
            return image_part(source.get("url") or f"data:;base64,{source.get('data')}")
        case {"type": "tool_reference", "tool_name": str(name)}:
            return text_part(name)
        case _:
            return text_part(text_of([block], field))


class MessagesReply(BlocksReply):
    """A message."""

    keep_alive = 'event: ping\ndata: {"type":"ping"}\n\n'

    def begin(self) -> Iterator[Json]:
        unfinished = {"stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._message([], unfinished)}

    def open(self, block: Block) -> Iterator[Json]:
        content = _content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grow(self, block: Block, text: str, logprobs: list[Json]) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def close(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message(list(map(_content, self.blocks)), self._ending())

    def _message(self, content: list[Json], ending: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **ending, "usage": self._usage()}

    def _ending(self) -> Json:
        reason = self.choice.finish_reason or "stop"
        if reason == "stop" and isinstance(self.choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.choice.stop_reason}
        if reason == "length" and _filled_the_context(self.states[0]):
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.num_generated_tokens,
        }


def _filled_the_context(state: RequestState) -> bool:
    """Whether the output took all the room there was, which was less than was asked for."""
    room = state.request.max_tokens
    return state.output.usage.num_generated_tokens == room != state.request.params.max_tokens


def _content(block: Block) -> Json:
    if call := block.call:
        arguments = json.loads(block.text or "{}")  # a block opens empty
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
