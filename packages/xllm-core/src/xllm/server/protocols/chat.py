"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import ChatOptions
from xllm.outputs import CompletionOutput, Delta, ToolCall
from xllm.server.errors import Json
from xllm.server.protocols.base import MAX_MESSAGES, Fields, Served
from xllm.server.protocols.openai import (
    CacheHints,
    ChoicesBody,
    ChoicesReply,
    effort_variables,
    token_logprobs,
)


class Message(Fields):
    """Clients send back whatever a reply held, so other fields are let through to the template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Json] | None = None
    tool_calls: list[Json] = []
    function_call: Json | None = None
    audio: None = None

    def plain(self) -> Json:
        calls = (
            [{"type": "function", "function": self.function_call}]
            if self.function_call
            else self.tool_calls
        )
        return {
            **(self.model_extra or {}),
            "role": self.role,
            "content": self.content,
            "tool_calls": calls,
        }


class Conversation(Fields):
    """All that shapes a chat's prompt."""

    messages: list[Message] = Field(max_length=MAX_MESSAGES)
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    functions: list[Json] = []
    """With `function_call`, the older form of the three fields above."""
    function_call: Literal["auto", "none"] | Json = "auto"
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False

    def conversation(self) -> tuple[list[Json], ChatOptions]:
        flags = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        tools, choice = self.tools, self.tool_choice
        if self.functions:
            tools = [{"function": function} for function in self.functions]
            choice = (
                self.function_call
                if isinstance(self.function_call, str)
                else {"function": self.function_call}
            )
        return [message.plain() for message in self.messages], ChatOptions(
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            chat_template_kwargs={
                **effort_variables(self.reasoning_effort),
                **flags,
                **self.chat_template_kwargs,
            },
        )


class ChatBody(ChoicesBody, Conversation, CacheHints):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    prediction: Json | None = None
    """A hint that never changes the output."""

    def spelling(self, field: str) -> str:
        if field == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return "top_logprobs" if field == "logprobs" else super().spelling(field)

    def reply(self, served: Served, request_id: str) -> "ChatReply":
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        max_tokens = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        params = self.choice_params(max_tokens, self.top_logprobs if self.logprobs else None)
        messages, options = self.conversation()
        state = served.input_processor.chat(
            messages, params, options, add_special_tokens=self.add_special_tokens
        )
        return ChatReply(f"chatcmpl-{request_id}", served, state, self)


class ChatReply(ChoicesReply):
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, reply_id: str, served: Served, state: RequestState, body: ChatBody) -> None:
        super().__init__(reply_id, served.name, [state], body)
        self._tokenizer, self._body = served.input_processor.tokenizer, body
        self._started: set[int] = set()

    def events(self, place: int, delta: Delta) -> Iterator[Json]:
        if not self._body.stream:
            return
        if delta.index not in self._started:
            self._started.add(delta.index)
            opening = {"role": "assistant", "content": ""}
            yield self.chunk(
                {"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}
            )
        message = self._message(delta)
        if message or delta.finish_reason or self._body.logprobs:
            yield self.chunk(self._choice(delta, delta=message))

    def whole_choice(self, place: int, index: int) -> Json:
        output = self.states[0].output.outputs[index]
        message = {
            "role": "assistant",
            "content": None if output.tool_calls else "",
            **self._message(output),
        }
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(output, message=message)

    def _message(self, piece: Delta | CompletionOutput) -> Json:
        message: Json = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls and self._body.functions:
            message["function_call"] = _call(piece.tool_calls[0])["function"]
        elif piece.tool_calls:
            message["tool_calls"] = list(map(_call, piece.tool_calls))
        return message

    def _choice(self, piece: Delta | CompletionOutput, **message: Any) -> Json:
        logprobs = (
            {"content": token_logprobs(self._tokenizer, piece.logprobs or ())}
            if self._body.logprobs
            else None
        )
        older = self._body.functions and piece.finish_reason == "tool_calls"
        reason = "function_call" if older else piece.finish_reason
        return {"index": piece.index, **message, "logprobs": logprobs, "finish_reason": reason}


def _call(call: ToolCall) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
