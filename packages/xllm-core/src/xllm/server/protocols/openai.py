"""What OpenAI's completions, chat completions and responses share."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import Field

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.outputs import Logprob, Logprobs
from xllm.params import SamplingParams
from xllm.server.errors import Json, to_json
from xllm.server.protocols.base import Fields, Reply, SamplingBody


class SchemaFormat(Fields):
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool = False
    """The schema is enforced either way."""


class ResponseFormat(SchemaFormat):
    """Chat completions put the schema under `json_schema`; the other protocols put it beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def to_schema(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        schema = (self.json_schema or self).schema_
        if schema is None:
            raise RequestError("json_schema", "is of type json_schema, but has no schema")
        return schema


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class CacheHints(Fields):
    """Accepted because the prefix cache needs no hints, and nothing is stored or moderated."""

    store: bool = False
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None


class ChoicesBody(SamplingBody):
    """The fields of both kinds of completion."""

    max_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = {}
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    spellings: ClassVar[dict[str, str]] = {"json_schema": "response_format"}

    def spelling(self, field: str) -> str:
        return "best_of" if field == "n" and self.best_of else super().spelling(field)

    def choice_params(
        self, max_tokens: int | None, logprobs: int | None, **others: Any
    ) -> SamplingParams:
        if self.best_of is not None and self.best_of != self.n:
            if not self.best_of > self.n > 0 or self.stream:
                raise RequestError(
                    "best_of",
                    "must be at least n, which must be positive, and equal it in a stream",
                )
            logprobs = logprobs or 0
        return self.params(
            n=self.best_of or self.n,
            max_tokens=max_tokens,
            logprobs=logprobs,
            stop=self.stop or (),
            include_stop_str_in_output=self.include_stop_str_in_output,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            json_schema=self.response_format.to_schema() if self.response_format else None,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
            **others,
        )


class ChoicesReply(Reply):
    objects: ClassVar[tuple[str, str]]
    """What the whole reply and a chunk are called."""

    def __init__(
        self, reply_id: str, model: str, states: list[RequestState], body: ChoicesBody
    ) -> None:
        super().__init__(reply_id, model, states)
        self._n, self._options = body.n, body.stream_options

    def chunk(self, *choices: Json) -> Json:
        chunk = self._envelope(self.objects[1], list(choices))
        if self._options.include_usage:
            chunk["usage"] = (
                self._usage() if self._options.continuous_usage_stats or not choices else None
            )
        return chunk

    def closing(self) -> list[Json]:
        return [self.chunk()] if self._options.include_usage else []

    def frames(self, events: Iterable[Json]) -> str:
        return "".join([f"data: {to_json(event)}\n\n" for event in events])

    def last_frames(self) -> str:
        return super().last_frames() + "data: [DONE]\n\n"

    def whole(self) -> Json:
        kept = [(place, index) for place in range(len(self.states)) for index in self._best(place)]
        choices = [
            {**self.whole_choice(*where), "index": number} for number, where in enumerate(kept)
        ]
        return {**self._envelope(self.objects[0], choices), "usage": self._usage()}

    @abstractmethod
    def whole_choice(self, place: int, index: int) -> Json: ...

    def _best(self, place: int) -> list[int]:
        """With `best_of`, the `n` choices with the highest logprob per token."""
        outputs = self.states[place].output.outputs
        if len(outputs) > self._n:
            outputs = sorted(
                outputs, key=lambda o: -(o.cumulative_logprob or 0) / max(len(o.token_ids), 1)
            )
        return [output.index for output in outputs[: self._n]]

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        usage = self.usage
        reasoning = sum(
            choice.num_reasoning_tokens for each in self.states for choice in each.output.outputs
        )
        return {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_generated_tokens,
            "total_tokens": usage.num_total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }


def token_logprobs(tokenizer: Tokenizer, entries: Iterable[Logprobs]) -> list[Json]:
    """In the form of chat completions and responses."""

    def describe(token: int, logprob: Logprob) -> Json:
        return {
            "token": logprob.decoded_token,
            "logprob": logprob.logprob,
            "bytes": list(tokenizer.token_bytes(token)),
        }

    def likeliest(entry: Logprobs) -> list[Json]:
        ranked = sorted((logprob.rank, token) for token, logprob in entry.items() if logprob.rank)
        return [describe(token, entry[token]) for _, token in ranked]

    return [
        {**describe(*next(iter(entry.items()))), "top_logprobs": likeliest(entry)}
        for entry in entries
    ]


def effort_variables(effort: str | None) -> Json:
    """What chat templates call a reasoning effort."""
    return (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )
