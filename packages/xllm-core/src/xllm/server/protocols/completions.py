"""`/v1/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from attrs import define
from pydantic import Field, StrictInt

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.detokenizer import Detokenizer
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.outputs import CompletionOutput, Delta, Logprobs
from xllm.server.errors import Json
from xllm.server.protocols.base import Served
from xllm.server.protocols.openai import ChoicesBody, ChoicesReply

MAX_SEQUENCES = 4096
"""Prompts times choices in one request."""

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = str | Tokens | Annotated[list[str | Tokens], Field(fail_fast=True)]


def listed(given: Any) -> list[str | list[int]]:
    return [given] if not given or isinstance(given, str) or isinstance(given[0], int) else given


class CompletionBody(ChoicesBody):
    prompt: Prompts = ""
    token_ids: Tokens = []
    """Takes the place of `prompt`."""
    echo: bool = False
    logprobs: int | None = None
    suffix: Literal[""] = ""
    add_special_tokens: bool = True

    def reply(self, served: Served, request_id: str) -> "CompletionReply":
        prompts = listed(self.token_ids or self.prompt)
        max_tokens = 16 if self.max_tokens is None else self.max_tokens
        params = self.choice_params(
            max_tokens, self.logprobs, prompt_logprobs=self.logprobs if self.echo else None
        )
        if len(prompts) * params.n > MAX_SEQUENCES:
            raise RequestError(
                "prompt",
                f"asks for {len(prompts) * params.n} choices; the limit is {MAX_SEQUENCES}",
            )
        states = [
            served.input_processor.completion(p, params, add_special_tokens=self.add_special_tokens)
            for p in prompts
        ]
        return CompletionReply(f"cmpl-{request_id}", served, states, self)


class CompletionReply(ChoicesReply):
    objects = "text_completion", "text_completion"

    def __init__(
        self, reply_id: str, served: Served, states: list[RequestState], body: CompletionBody
    ) -> None:
        super().__init__(reply_id, served.name, states, body)
        self._tokenizer, self._body = served.input_processor.tokenizer, body
        self._scorers: dict[tuple[int, int], _Scorer] = {}
        self._started: set[tuple[int, int]] = set()

    def events(self, place: int, delta: Delta) -> Iterator[Json]:
        if self._body.stream:
            choice = self._choice(place, delta)
            if choice["text"] or choice["logprobs"] or delta.finish_reason:
                yield self.chunk(choice)

    def whole_choice(self, place: int, index: int) -> Json:
        return self._choice(place, self.states[place].output.outputs[index])

    def _choice(self, place: int, piece: Delta | CompletionOutput) -> Json:
        key, text, logprobs = (place, piece.index), piece.text, None
        echo = self._body.echo and key not in self._started
        self._started.add(key)
        if echo:
            text = self._prompt(place) + text
        if self._body.logprobs is not None:
            logprobs = self._logprobs(place, piece, echo)
        return {
            "index": place * self._body.n + piece.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }

    def _prompt(self, place: int) -> str:
        output = self.states[place].output
        return (
            self._tokenizer.decode(output.prompt_token_ids)
            if output.prompt is None
            else output.prompt
        )

    def _logprobs(self, place: int, piece: Delta | CompletionOutput, echo: bool) -> Json:
        tokenizer, output, key = self._tokenizer, self.states[place].output, (place, piece.index)
        rows: list[tuple[object, ...]] = []
        if echo:
            prompt = self._prompt(place)
            added = {
                t
                for t in tokenizer.special_tokens & {*output.prompt_token_ids}
                if tokenizer.token_text(t) not in prompt
            }
            scorer = _Scorer(tokenizer, Detokenizer(tokenizer, [], added), 0)
            rows += map(scorer.row, output.prompt_token_ids, output.prompt_logprobs or ())
        if key not in self._scorers:
            hidden = tokenizer.special_tokens if self._body.skip_special_tokens else ()
            text = Detokenizer(tokenizer, output.prompt_token_ids, hidden)
            self._scorers[key] = _Scorer(tokenizer, text, len(self._prompt(place)))
        rows += map(self._scorers[key].row, piece.token_ids, piece.logprobs or ())
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[i] for row in rows] for i, name in enumerate(names)}


@define
class _Scorer:
    """Describes tokens in turn, keeping count of where each starts in the text."""

    tokenizer: Tokenizer
    text: Detokenizer
    offset: int

    def row(
        self, token: int, entry: Logprobs | None
    ) -> tuple[str, float | None, dict[str, float] | None, int]:
        start = self.offset
        self.offset += len(self.text.push(token))
        if entry is None:
            return self._name(token), None, None, start
        return (
            self._name(token),
            entry[token].logprob,
            {self._name(t): e.logprob for t, e in entry.items()},
            start,
        )

    def _name(self, token: int) -> str:
        """Names are keys, so those of tokens that are not whole characters must differ too."""
        raw = self.tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
