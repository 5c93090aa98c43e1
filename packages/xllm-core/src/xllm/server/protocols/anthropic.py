"""Anthropic's `/v1/messages`, and its token counting."""

from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from xllm.errors import RequestError
from xllm.frontend.text.conversation import ChatOptions, text_of
from xllm.outputs import Logprobs
from xllm.server.errors import Json
from xllm.server.protocols.base import MAX_MESSAGES, Fields, SamplingBody, Served
from xllm.server.protocols.blocks import Block, BlocksReply, Transcript
from xllm.server.protocols.openai import ResponseFormat, effort_variables


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class CountBody(Fields):
    """All that shapes the prompt."""

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | list[Json] = ""
    tools: list[Json] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Json | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}
    cache_control: Json | None = None
    """The prefix cache needs no hints."""

    def count(self, served: Served) -> Json:
        served.check_name(self.model)
        return {"input_tokens": len(served.input_processor.tokenize_chat(*self.conversation()))}

    def conversation(self) -> tuple[list[Json], ChatOptions]:
        transcript = Transcript(text_of(self.system, "system"))
        for i, turn in enumerate(self.messages):
            for block in (
                [{"type": "text", "text": turn.content}]
                if isinstance(turn.content, str)
                else turn.content
            ):
                _add(transcript, turn.role, block, f"messages[{i}].content")
        variables = effort_variables(self.output_config.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.get("type") != "disabled"
        if self.messages[-1].role == "assistant":
            variables["continue_final_message"] = True
        choice = self.tool_choice
        named = {"function": {"name": choice.name}}
        return transcript.messages, ChatOptions(
            tools=[_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)],
            tool_choice=named
            if choice.type == "tool"
            else "required"
            if choice.type == "any"
            else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            chat_template_kwargs=variables | self.chat_template_kwargs,
        )


class MessagesBody(SamplingBody, CountBody):
    max_tokens: int
    stop_sequences: list[str] = []

    spellings: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "json_schema": "output_config.format",
    }

    def reply(self, served: Served, request_id: str) -> "MessagesReply":
        form = self.output_config.format
        params = self.params(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=form and form.to_schema(),
        )
        messages, options = self.conversation()
        return MessagesReply(
            f"msg_{request_id}", served.name, served.input_processor.chat(messages, params, options)
        )


def _add(transcript: Transcript, role: str, block: Json, field: str) -> None:
    match block.get("type"):
        case "tool_use":
            transcript.call(block.get("id"), block.get("name"), block.get("input"))
        case "tool_result":
            text = text_of(block.get("content"), field)
            transcript.result(
                block.get("tool_use_id"), f"Error: {text}" if block.get("is_error") else text
            )
        case "image" if isinstance(source := block.get("source"), dict):
            transcript.show(role, source.get("url") or f"data:;base64,{source.get('data')}")
        case "thinking":
            transcript.reason(text_of(block.get("thinking"), field))
        case "redacted_thinking":  # only its maker can read it
            pass
        case _:
            transcript.say(role, text_of([block], field))


def _tool(tool: Json, field: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(field, f"tools of type {tool['type']!r} are not supported")
    function = {"name": tool.get("name"), "description": tool.get("description", "")}
    return {"function": {**function, "parameters": tool.get("input_schema")}}


class MessagesReply(BlocksReply):
    def begin(self) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self._message([], {"stop_reason": None, "stop_sequence": None}),
        }

    def open(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grow(self, block: Block, text: str, logprobs: list[Logprobs]) -> Json:
        kind, key = _DELTAS[block.kind]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: text},
        }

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
        reason, sequence = self.choice.finish_reason, self.choice.stop_reason
        if reason == "stop" and isinstance(sequence, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        return {"stop_reason": _STOP_REASONS[reason or "stop"], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.num_generated_tokens,
        }


_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.call:
        arguments = {}
        with suppress(ValueError):
            arguments = from_json(block.text, allow_partial=True, allow_inf_nan=False)
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
