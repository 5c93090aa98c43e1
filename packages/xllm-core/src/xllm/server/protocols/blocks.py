"""For protocols whose reply is a row of blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal

from attrs import Factory, define

from xllm.frontend.output_processor import RequestState
from xllm.outputs import Delta, Logprobs, ToolCall
from xllm.server.errors import Json
from xllm.server.protocols.base import Reply

Kind = Literal["reasoning", "text", "call"]


@define
class Block:
    index: int
    kind: Kind
    call: ToolCall | None = None
    text: str = ""
    """Of a call, its arguments."""
    logprobs: list[Logprobs] = Factory(list)


class BlocksReply(Reply):
    def __init__(self, reply_id: str, model: str, state: RequestState) -> None:
        super().__init__(reply_id, model, [state])
        self.choice, self.blocks = state.output.outputs[0], list[Block]()
        self._begun = False
        self._logprobs: list[Logprobs] = []  # of tokens whose text has not come out yet

    def events(self, place: int, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begin()
        self._logprobs += delta.logprobs or ()
        if delta.reasoning:
            yield from self._append("reasoning", delta.reasoning)
        if delta.text:
            yield from self._append("text", delta.text)
        for call in delta.tool_calls:
            yield from self._append("call", call.arguments, call if call.name else None)
        if delta.finish_reason and self.blocks:
            yield from self.close(self.blocks[-1])

    def _append(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.close(self.blocks[-1])
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield from self.open(self.blocks[-1])
        block, logprobs, self._logprobs = self.blocks[-1], self._logprobs, []
        block.text += text
        block.logprobs += logprobs
        if text:
            yield self.grow(block, text, logprobs)

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str, logprobs: list[Logprobs]) -> Json: ...

    @abstractmethod
    def close(self, block: Block) -> Iterable[Json]: ...


class Transcript:
    """Gathers blocks into chat messages, in which an assistant's reasoning, text and calls are one."""

    def __init__(self, system: str | None) -> None:
        self.messages: list[Json] = []
        if system:
            self.say("system", system)

    def say(self, role: str, text: str) -> None:
        self._current(role)["content"].append({"type": "text", "text": text})

    def show(self, role: str, url: object) -> None:
        self._current(role)["content"].append({"type": "image_url", "image_url": url})

    def reason(self, text: str) -> None:
        self._current("assistant")["reasoning_content"] = text

    def call(self, call_id: object, name: object, arguments: object) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._current("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: object, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _current(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]
