"""`/v1/responses`, without stored state."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.conversation import ChatOptions, text_of
from xllm.outputs import Logprobs
from xllm.server.errors import ApiError, Json, to_json
from xllm.server.protocols.base import MAX_MESSAGES, Fields, SamplingBody, Served
from xllm.server.protocols.blocks import Block, BlocksReply, Transcript
from xllm.server.protocols.openai import (
    CacheHints,
    ResponseFormat,
    StreamOptions,
    effort_variables,
    token_logprobs,
)

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")
_LOGPROBS = "message.output_text.logprobs"


class TextConfig(Fields):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None
    """The reasoning itself is returned, in place of a summary."""


class ResponsesBody(SamplingBody, CacheHints):
    input: str | Annotated[list[Json], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    previous_response_id: str | None = None
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: Json = {}

    spellings: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "logprobs": "top_logprobs",
        "json_schema": "text.format",
    }

    def reply(self, served: Served, request_id: str) -> "ResponsesReply":
        if self.previous_response_id:
            raise RequestError(
                "previous_response_id", "no response is stored; send the conversation in input"
            )
        for name in _ECHOED:
            try:
                to_json(getattr(self, name))
            except ValueError:
                raise RequestError(name, "holds a number that is not finite") from None
        transcript = Transcript(self.instructions)
        for i, item in enumerate(
            [{"content": self.input}] if isinstance(self.input, str) else self.input
        ):
            _add(transcript, item, f"input[{i}]")
        options = ChatOptions(
            tools=list(map(_nested, self.tools)),
            tool_choice=self.tool_choice
            if isinstance(self.tool_choice, str)
            else _nested(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=effort_variables(self.reasoning.effort)
            | self.chat_template_kwargs,
        )
        params = self.params(
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
            json_schema=self.text.format.to_schema(),
        )
        return ResponsesReply(
            request_id,
            served,
            served.input_processor.chat(transcript.messages, params, options),
            self,
        )


def _add(transcript: Transcript, item: Json, field: str) -> None:
    match item.get("type") or "message":
        case "message" if item.get("role", "user") in ("user", "assistant", "system", "developer"):
            role, content = item.get("role", "user"), item.get("content")
            for part in (
                content if isinstance(content, list) else [{"type": "text", "text": content}]
            ):
                if isinstance(part, dict) and part.get("type") == "input_image":
                    transcript.show(role, part.get("image_url"))
                else:
                    transcript.say(role, text_of([part], f"{field}.content", _TEXT_PARTS))
        case "message":
            raise RequestError(f"{field}.role", "must be user, assistant, system or developer")
        case "function_call":
            transcript.call(item.get("call_id"), item.get("name"), item.get("arguments"))
        case "function_call_output":
            transcript.result(
                item.get("call_id"), text_of(item.get("output"), f"{field}.output", _TEXT_PARTS)
            )
        case "reasoning":
            transcript.reason(text_of(item.get("content"), f"{field}.content", _TEXT_PARTS))
        case kind:
            raise RequestError(field, f"items of type {kind!r} are not supported")


def _nested(tool: Json) -> Json:
    """A tool or a choice of one, as chat completions have it. What is no function is refused there."""
    function = {
        key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None
    }
    return {"function": function} if tool.get("type") == "function" else {}


class ResponsesReply(BlocksReply):
    def __init__(
        self, request_id: str, served: Served, state: RequestState, body: ResponsesBody
    ) -> None:
        super().__init__(f"resp_{request_id}", served.name, state)
        self._request_id, self._tokenizer, self._body = (
            request_id,
            served.input_processor.tokenizer,
            body,
        )
        self._numbers = itertools.count()

    def frames(self, events: Iterable[Json]) -> str:
        return super().frames({**event, "sequence_number": next(self._numbers)} for event in events)

    def begin(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response("in_progress")}

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._event("content_part.added", block, part=self._part(block))

    def grow(self, block: Block, text: str, logprobs: list[Logprobs]) -> Json:
        return self._event(f"{_STREAMS[block.kind]}.delta", block, logprobs, delta=text)

    def close(self, block: Block) -> Iterator[Json]:
        done = f"{_STREAMS[block.kind]}.done"
        if block.call:
            yield self._event(done, block, name=block.call.name, arguments=block.text)
        else:
            yield self._event(done, block, block.logprobs, text=block.text)
            yield self._event("content_part.done", block, part=self._part(block))
        yield {
            "type": "response.output_item.done",
            "output_index": block.index,
            "item": self._done(block),
        }

    def closing(self) -> Iterator[Json]:
        yield {"type": f"response.{self._status}", "response": self.whole()}

    def failure(self, error: ApiError, path: str) -> Json:
        problem = {"code": "server_error", "message": error.message}
        return {
            "type": "response.failed",
            "response": {**self._response("failed"), "error": problem},
        }

    def whole(self) -> Json:
        usage = self.usage
        return {
            **self._response(self._status),
            "output": list(map(self._done, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"}
            if self._status == "incomplete"
            else None,
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.num_generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self.choice.num_reasoning_tokens},
                "total_tokens": usage.num_total_tokens,
            },
        }

    @property
    def _status(self) -> str:
        return "incomplete" if self.choice.finish_reason == "length" else "completed"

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

    def _event(
        self, kind: str, block: Block, logprobs: list[Logprobs] | None = None, **fields: Any
    ) -> Json:
        if not block.call:
            fields["content_index"] = 0
        if logprobs is not None and block.kind == "text":
            fields["logprobs"] = token_logprobs(self._tokenizer, logprobs)
        return {
            "type": f"response.{kind}",
            "item_id": self._item_id(block),
            "output_index": block.index,
            **fields,
        }

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._request_id}_{block.index}"

    def _done(self, block: Block) -> Json:
        return self._item(block, self._status if block is self.blocks[-1] else "completed")

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if call := block.call:
            return {
                **item,
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": block.text,
            }
        content = [self._part(block)] if block.text else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = token_logprobs(self._tokenizer, block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "tool_choice",
    "tools",
)
