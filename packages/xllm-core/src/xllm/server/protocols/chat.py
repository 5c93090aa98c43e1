"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import MAX_TOOLS, ChatOptions
from xllm.outputs import CompletionOutput, Delta, ToolCall
from xllm.server.errors import Json
from xllm.server.protocols.base import ModelBody, Served
from xllm.server.protocols.fields import Fields, Unsupported, at_most
from xllm.server.protocols.limits import MAX_MESSAGES
from xllm.server.protocols.openai import (
    ChoicesBody,
    ChoicesReply,
    LogprobsFormatter,
    effort_variables,
)
from xllm.server.protocols.tools import Toolset, custom_arguments
from xllm.server.protocols.transcript import Conversation, text_part, without_billing_header

_FUNCTION_KEYS = ("name", "description", "parameters", "arguments")


class Message(Fields):
    """One message. Its unknown fields reach the chat template, which may have a use for them."""

    unsupported = {"audio": Unsupported()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[Json], at_most(MAX_MESSAGES)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Json], at_most(MAX_MESSAGES)] = []
    tool_call_id: Any = None
    function_call: Json | None = None

    def plain(self) -> Json:
        message = self.model_dump(
            exclude={"content", "tool_calls", "function_call"}, exclude_none=True
        )
        message["content"] = self._content()
        if self.function_call:
            message["tool_calls"] = [{"type": "function", "function": self.function_call}]
        else:
            message["tool_calls"] = list(map(_as_function_call, self.tool_calls))
        return message

    def _content(self) -> str | list[Json] | None:
        """Gateways pass Claude Code's system prompt on to this protocol too."""
        if self.role not in ("system", "developer") or not self.content:
            return self.content
        if isinstance(self.content, str):
            return without_billing_header(self.content)

        first, *rest = self.content
        text = first.get("text")
        if not isinstance(text, str) or text == (kept := without_billing_header(text)):
            return self.content
        return [text_part(kept), *rest] if kept else rest


def _as_function_call(call: Json) -> Json:
    custom = call.get("custom")
    if not isinstance(custom, dict):
        return call
    function = {"name": custom.get("name"), "arguments": custom_arguments(custom.get("input"))}
    return {"id": call.get("id"), "type": "function", "function": function}


class ChatPrompt(ModelBody):
    """All that shapes a chat's prompt."""

    nested = {
        "messages": (),
        "content": ("type", "text", "image_url", "image", "url"),
        "image_url": ("url",),
        "tool_calls": ("id", "index", "type", "function", "custom"),
        "tools": ("type", "function", "custom"),
        "tool_choice": ("type", "function", "custom", "allowed_tools"),
        "function": _FUNCTION_KEYS,
        "functions": _FUNCTION_KEYS,
        "function_call": _FUNCTION_KEYS,
        "custom": ("name", "description", "format", "input"),
    }

    messages: Annotated[list[Message], at_most(MAX_MESSAGES)]
    tools: Annotated[list[Json], at_most(MAX_TOOLS)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[list[Json], at_most(MAX_TOOLS)] = []
    """With `function_call`, the older form of the three fields above."""
    function_call: Literal["auto", "none"] | Json = "auto"
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False

    def toolset(self) -> Toolset:
        toolset = Toolset()
        if self.functions:
            for index, function in enumerate(self.functions):
                toolset.add_function(function, f"functions[{index}]")
            return toolset

        for index, tool in enumerate(self.tools):
            match tool.get("type") or "function":
                case "function":
                    toolset.add_function(tool.get("function"), f"tools[{index}].function")
                case "custom":
                    toolset.add_custom(tool.get("custom"), f"tools[{index}].custom")
                case _:
                    toolset.leave_out(tool, f"tools[{index}]")
        return toolset

    def conversation(self, toolset: Toolset) -> Conversation:
        flags = self.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
        )
        variables = effort_variables(self.reasoning_effort) | flags | self.chat_template_kwargs
        choice = toolset.choose(self.function_call if self.functions else self.tool_choice)
        options = ChatOptions(
            tools=toolset.tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            chat_template_kwargs=variables,
        )
        messages = [message.plain() for message in self.messages]
        return Conversation(messages, options, toolset.origins, self.add_special_tokens)


class ChatBody(ChoicesBody, ChatPrompt):
    """A request for a chat completion."""

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    def spelling(self, field: str) -> str:
        if field == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return "top_logprobs" if field == "logprobs" else super().spelling(field)

    def reply(self, served: Served, request_id: str) -> "ChatReply":
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        max_tokens = self.max_completion_tokens
        if max_tokens is None:
            max_tokens = self.max_tokens
        params = self.choice_params(max_tokens, self.top_logprobs if self.logprobs else None)

        toolset = self.toolset()
        state = self.conversation(toolset).admit(served, params)
        return ChatReply(f"chatcmpl-{request_id}", served, state, self, toolset)


class ChatReply(ChoicesReply):
    """A chat completion."""

    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, reply_id: str, served: Served, state: RequestState, body: ChatBody, toolset: Toolset
    ) -> None:
        super().__init__(reply_id, served.name, [state], body)
        self._body = body
        self._toolset = toolset
        self._logprobs = LogprobsFormatter(served.input_processor.tokenizer)
        self._started: set[int] = set()

    def streamed_choices(self, prompt_index: int, delta: Delta) -> Iterator[Json]:
        if delta.index not in self._started:
            self._started.add(delta.index)
            opening = {"role": "assistant", "content": ""}
            yield {"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}

        message = self._message(delta)
        if message or delta.finish_reason or self._body.logprobs or self._body.return_token_ids:
            yield self._choice(delta, delta=message)

    def whole_choice(self, prompt_index: int, output: CompletionOutput) -> Json:
        no_text = None if output.tool_calls else ""
        message = {"role": "assistant", "content": no_text, **self._message(output)}
        return self._choice(output, message=message)

    def _message(self, piece: Delta | CompletionOutput) -> Json:
        message: Json = {"content": piece.text} if piece.text else {}
        if piece.reasoning and self._body.include_reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls and self._body.functions:
            message["function_call"] = self._call(piece.tool_calls[0])["function"]
        elif piece.tool_calls:
            message["tool_calls"] = list(map(self._call, piece.tool_calls))
        return message

    def _call(self, made: ToolCall) -> Json:
        call = self._toolset.restore(made)
        head = {"index": made.index, "id": call.id} if self._body.stream else {"id": call.id}
        if call.custom:
            return {**head, "type": "custom", "custom": {"name": call.name, "input": call.input}}
        function = {"name": call.name, "arguments": call.input}
        return {**head, "type": "function", "function": function}

    def _choice(self, piece: Delta | CompletionOutput, **message: Any) -> Json:
        logprobs = None
        if self._body.logprobs:
            logprobs = {"content": self._logprobs.format(piece.logprobs or ())}

        reason: str | None = piece.finish_reason
        if reason == "tool_calls" and self._body.functions:
            reason = "function_call"
        return {"index": piece.index, **message, "logprobs": logprobs, "finish_reason": reason}
