"""For protocols whose reply is a row of blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Literal

from attrs import Factory, define

from xllm.frontend.output_processor import RequestState
from xllm.outputs import Delta, Logprobs
from xllm.server.errors import Json
from xllm.server.protocols.base import Reply
from xllm.server.protocols.tools import Call, Toolset

Kind = Literal["reasoning", "text", "call"]


@define
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    kind: Kind
    call: Call | None = None
    pieces: list[str] = Factory(list)
    logprobs: list[Json] = Factory(list)
    """In the protocol's form."""
    cut_short: bool = False

    @property
    def text(self) -> str:
        """Of a call, its input."""
        return "".join(self.pieces)


class BlocksReply(Reply):
    """A reply with one choice, made of blocks."""

    def __init__(self, reply_id: str, model: str, state: RequestState, toolset: Toolset) -> None:
        super().__init__(reply_id, model, [state])
        self.choice = state.output.outputs[0]
        self.blocks: list[Block] = []
        self._toolset = toolset
        self._begun = False
        self._logprobs: list[Json] = []  # of tokens whose text has not come out yet

    def events(self, prompt_index: int, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begin()

        if delta.logprobs:
            self._logprobs += self.describe_logprobs(delta.logprobs)
        if delta.reasoning:
            yield from self._append("reasoning", delta.reasoning)
        if delta.text:
            yield from self._append("text", delta.text)
        for call in map(self._toolset.restore, delta.tool_calls):
            yield from self._append("call", call.input, call)

        if delta.finish_reason and self.blocks:
            last = self.blocks[-1]
            last.cut_short = delta.finish_reason == "length" and not last.call
            yield from self.close(last)

    def _append(self, kind: Kind, text: str, call: Call | None = None) -> Iterator[Json]:
        if call or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.close(self.blocks[-1])
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield from self.open(self.blocks[-1])

        logprobs = self._logprobs
        self._logprobs = []
        block = self.blocks[-1]
        block.pieces.append(text)
        block.logprobs += logprobs
        if text:
            yield self.grow(block, text, logprobs)

    def describe_logprobs(self, entries: list[Logprobs]) -> list[Json]:
        """The entries in the protocol's form, if it has one."""
        return []

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str, logprobs: list[Json]) -> Json: ...

    @abstractmethod
    def close(self, block: Block) -> Iterable[Json]: ...
