"""What answers in a chat: a model in this process, or one on a server."""

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from xllm.errors import ConfigError
from xllm.params import SamplingParams
from xllm.remote import RemoteModel, ServerError

if TYPE_CHECKING:
    from xllm.llm import LLM

Message = dict[str, Any]


class Piece(NamedTuple):
    """The next piece of a reply."""

    text: str = ""
    reasoning: str = ""
    tokens: int = 0
    finish_reason: str | None = None


class ChatModel(Protocol):
    """Answers a conversation."""

    name: str

    def answer(self, messages: list[Message]) -> Generator[Piece, None, None]:
        """Closing the generator aborts the reply."""


class Local:
    """A model in this process."""

    def __init__(self, llm: "LLM", params: SamplingParams) -> None:
        if not llm.tokenizer.chat_template:
            raise ConfigError(f"{llm.name} has no chat template; try its Instruct variant")
        self.name = llm.name
        self._llm = llm
        self._params = params

    def answer(self, messages: list[Message]) -> Generator[Piece, None, None]:
        with closing(self._llm.stream_chat(messages, self._params)) as deltas:
            for delta in deltas:
                yield Piece(delta.text, delta.reasoning, len(delta.token_ids), delta.finish_reason)


class Remote:
    """A model on an OpenAI-compatible server."""

    def __init__(
        self, url: str, name: str | None, api_key: str | None, sampling: dict[str, Any]
    ) -> None:
        self._model = RemoteModel(url, name, api_key)
        self._sampling = sampling
        self.name = self._model.name

    def answer(self, messages: list[Message]) -> Generator[Piece, None, None]:
        """An event with text counts as one token, until the usage tells better."""
        counted = 0
        finished = False
        fields = {"messages": messages, **self._sampling}
        with closing(self._model.stream("/v1/chat/completions", fields)) as events:
            for event in events:
                piece = _piece(event)
                if usage := event.get("usage"):
                    piece = piece._replace(tokens=usage["completion_tokens"] - counted)
                counted += piece.tokens
                finished |= bool(piece.finish_reason)
                if any(piece):
                    yield piece
        if not finished:
            raise ServerError("the server's reply ended before it was complete")


def _piece(event: Any) -> Piece:
    [choice, *_] = event.get("choices") or [{}]
    delta = choice.get("delta") or {}
    text = delta.get("content") or ""
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return Piece(text, reasoning, 1 if text or reasoning else 0, choice.get("finish_reason"))
