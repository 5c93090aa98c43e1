"""What OpenAI's completions, chat completions and responses share."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cache
from typing import Annotated, ClassVar, Literal

from attrs import Factory, asdict, define, evolve
from pydantic import Field, field_validator, model_validator

from xllm.errors import RequestError
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.outputs import CompletionOutput, Delta, Logprobs, Usage
from xllm.params import (
    GRAMMARS,
    MAX_CHOICE_STRINGS,
    MAX_LOGIT_BIASES,
    MAX_STOP_STRINGS,
    SamplingParams,
    StructuredOutputsParams,
)
from xllm.server.errors import Json, to_json
from xllm.server.protocols.base import Reply, SamplingBody
from xllm.server.protocols.fields import Fields, Unsupported, at_most

_GAP = "\0"
_GUIDED = ("json", "regex", "choice", "grammar")
"""What follows `guided_` in vLLM's older fields."""

Choices = Annotated[list[str], at_most(MAX_CHOICE_STRINGS)]


class SchemaFormat(Fields):
    """A JSON schema for the reply."""

    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool = False
    """The schema is enforced either way."""


class ResponseFormat(SchemaFormat):
    """The reply's format. Only chat completions put the schema under `json_schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def to_schema(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        schema = (self.json_schema or self).schema_
        if schema is None:
            raise RequestError("json_schema", "is of type json_schema, but has no schema")
        return schema


class StructuredOutputs(Fields):
    """vLLM's form of a constraint on the reply."""

    unsupported = {"structural_tag": Unsupported(), "whitespace_pattern": Unsupported()}

    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def to_params(self) -> StructuredOutputsParams:
        own = self.model_dump(include=set(StructuredOutputs.model_fields), by_alias=True)
        return StructuredOutputsParams(**own)


class StreamOptions(Fields):
    """Which chunks of a stream report usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(SamplingBody):
    """The fields of both kinds of completion."""

    spellings = {"json_schema": "response_format"}

    max_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    beam_width: int = 0
    """0 and 1 ask for no search."""
    num_return_sequences: int | None = None
    """Another name for `n`."""
    use_beam_search: bool = False
    """vLLM's form: as many beams as `best_of`, or else as `n`."""
    length_penalty: float = 1
    stop: str | Annotated[list[str], at_most(MAX_STOP_STRINGS)] = []
    include_stop_str_in_output: bool = False
    logit_bias: dict[int, float] = {}
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_size_first(cls, bias: object) -> object:
        """pydantic would check a mapping's size only after each of its entries."""
        if isinstance(bias, dict) and len(bias) > MAX_LOGIT_BIASES:
            raise ValueError(f"has {len(bias)} entries; the limit is {MAX_LOGIT_BIASES}")
        return bias

    @model_validator(mode="after")
    def _take_other_name_of_n(self) -> "ChoicesBody":
        if "n" not in self.model_fields_set and self.num_return_sequences:
            self.n = self.num_return_sequences
        return self

    def spelling(self, field: str) -> str:
        if field in GRAMMARS and (given := self._vllm_constraints()):
            return next(iter(given))
        if field == "n" and self.num_return_sequences:
            return "num_return_sequences"
        if field == "beam_width" and not self.beam_width:
            field = "n"
        return "best_of" if field == "n" and self.best_of else super().spelling(field)

    def choice_params(
        self, max_tokens: int | None, logprobs: int | None, echoed_logprobs: int | None = None
    ) -> SamplingParams:
        if self.prompt_logprobs is not None and self.stream:
            raise RequestError("prompt_logprobs", "cannot be streamed")
        if None not in (self.prompt_logprobs, echoed_logprobs):
            raise RequestError("prompt_logprobs", "cannot be combined with echo and logprobs")
        constraints = self._vllm_constraints()
        if len(constraints) > 1:
            first, second, *_ = constraints
            raise RequestError(second, f"cannot be combined with {first}")

        if self.num_return_sequences not in (None, 0, self.n):
            raise RequestError("num_return_sequences", "must equal n, if both are given")
        beam_width = self._beam_width()
        if beam_width is None and self.best_of not in (None, self.n):
            if not (self.best_of or 0) > self.n > 0 or self.stream:
                problem = "must be at least n, which must be positive, and equal it in a stream"
                raise RequestError("best_of", problem)
            logprobs = logprobs or 0  # to rank the choices by

        return self.params(
            n=self.n if beam_width else self.best_of or self.n,
            beam_width=beam_width,
            length_penalty=self.length_penalty,
            max_tokens=max_tokens,
            logprobs=logprobs,
            stop=self.stop or (),
            include_stop_str_in_output=self.include_stop_str_in_output,
            logit_bias=self.logit_bias,
            json_schema=self.response_format.to_schema() if self.response_format else None,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
            structured_outputs=next(iter(constraints.values()), None),
            prompt_logprobs=self.prompt_logprobs if echoed_logprobs is None else echoed_logprobs,
        )

    def _beam_width(self) -> int | None:
        if self.beam_width in (0, 1):
            return (self.best_of or self.n) if self.use_beam_search else None
        if self.best_of not in (None, self.n, self.beam_width):
            raise RequestError("best_of", "cannot be combined with beam_width")
        return self.beam_width

    def _vllm_constraints(self) -> dict[str, StructuredOutputsParams]:
        """By the field that gives each."""
        given = {}
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs.to_params()
        for kind in _GUIDED:
            if value := getattr(self, f"guided_{kind}"):
                given[f"guided_{kind}"] = StructuredOutputsParams(**{kind: value})
        return given


@define
class _RunningSum:
    """A sum of many counts, of which one changes at a time."""

    total: int = 0
    _counts: dict[object, int] = Factory(dict)

    def set(self, key: object, count: int) -> None:
        self.total += count - self._counts.get(key, 0)
        self._counts[key] = count


class _RunningUsage:
    """The usage so far, at a cost for each delta that does not grow with the choices."""

    def __init__(self, states: list[RequestState]) -> None:
        self._states = states
        self._prompt = sum(len(state.request.prompt) for state in states)
        self._generated = _RunningSum()
        self._cached = _RunningSum()
        self._reasoning = _RunningSum()

    def update(self, prompt_index: int, index: int) -> None:
        output = self._states[prompt_index].output
        choice = output.outputs[index]
        self._generated.set((prompt_index, index), len(choice.token_ids))
        self._reasoning.set((prompt_index, index), choice.num_reasoning_tokens)
        self._cached.set(prompt_index, output.num_cached_tokens)

    def describe(self) -> Json:
        usage = Usage(self._prompt, self._generated.total, self._cached.total)
        return _describe_usage(usage, self._reasoning.total)


class _FrameTemplate:
    """A frame with a gap for its text. It is empty if the text is not to be sent."""

    def __init__(self, frame: str) -> None:
        self._head, _, self._tail = frame.rpartition(to_json(_GAP))

    def fill(self, text: str) -> str:
        return self._head + to_json(text) + self._tail if self._head else ""


class ChoicesReply(Reply):
    """A reply with choices, whole or in chunks."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_in_choices: ClassVar[bool] = False
    """Whether each choice describes its prompt, rather than the reply its only one."""

    def __init__(
        self, reply_id: str, model: str, states: list[RequestState], body: ChoicesBody
    ) -> None:
        super().__init__(reply_id, model, states)
        self._n = body.n
        self._stream = body.stream
        self._has_token_ids = body.return_token_ids
        self._has_prompt_logprobs = body.prompt_logprobs is not None
        self._prompts_sent: set[int] = set()
        self._include_usage = body.stream_options.include_usage
        continuous = self._include_usage and body.stream_options.continuous_usage_stats
        self._running_usage = _RunningUsage(states) if continuous else None
        self._templates: dict[tuple[int, int, bool], _FrameTemplate] = {}
        """By prompt, by choice, and by whether it is for reasoning."""

    @abstractmethod
    def streamed_choices(self, prompt_index: int, delta: Delta) -> Iterable[Json]:
        """The choice of each chunk that a delta makes."""

    @abstractmethod
    def whole_choice(self, prompt_index: int, output: CompletionOutput) -> Json: ...

    def events(self, prompt_index: int, delta: Delta) -> Iterable[Json]:
        if not self._stream:
            return ()
        if self._running_usage:
            self._running_usage.update(prompt_index, delta.index)
        choices = self.streamed_choices(prompt_index, delta)
        if self._has_token_ids:
            return self._with_token_ids(list(choices), prompt_index, delta)
        return map(self._chunk, choices)

    def delta_frames(self, prompt_index: int, delta: Delta) -> str:
        """Most of a choice's chunks differ only in their text, so they are filled in, not built."""
        is_plain = not (delta.finish_reason or delta.tool_calls or self._running_usage)
        has_tokens = delta.logprobs is not None or self._has_token_ids
        if not is_plain or has_tokens or bool(delta.text) == bool(delta.reasoning):
            return super().delta_frames(prompt_index, delta)

        key = (prompt_index, delta.index, not delta.text)
        if template := self._templates.get(key):
            return template.fill(delta.text or delta.reasoning)

        frames = super().delta_frames(prompt_index, delta)  # first, since it may open the choice
        probe = evolve(delta, text=delta.text and _GAP, reasoning=delta.reasoning and _GAP)
        self._templates[key] = _FrameTemplate(super().delta_frames(prompt_index, probe))
        return frames

    def closing(self) -> list[Json]:
        if not self._include_usage:
            return []
        return [{**self._envelope(self.chunk_object, []), "usage": self._final_usage()}]

    def frames(self, events: Iterable[Json]) -> str:
        return "".join([f"data: {to_json(event)}\n\n" for event in events])

    def last_frames(self) -> str:
        return super().last_frames() + "data: [DONE]\n\n"

    def whole(self) -> Json:
        reply = self._envelope(self.whole_object, [])
        choices = reply["choices"]
        for prompt_index, state in enumerate(self.states):
            about_prompt = self._describe_prompt(prompt_index)
            for output in self._best(state.output.outputs):
                choice = {**self.whole_choice(prompt_index, output), "index": len(choices)}
                if self._has_token_ids:
                    choice["token_ids"] = output.token_ids
                (choice if self.prompt_in_choices else reply).update(about_prompt)
                choices.append(choice)
        return {**reply, "usage": self._final_usage()}

    def _describe_prompt(self, prompt_index: int) -> Json:
        """vLLM's fields about a prompt, as far as they are asked for."""
        output = self.states[prompt_index].output
        fields: Json = {}
        if self._has_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self._has_prompt_logprobs:
            fields["prompt_logprobs"] = [
                entry and {str(token): asdict(entry[token]) for token in entry}
                for entry in output.prompt_logprobs or ()
            ]
        return fields

    def _with_token_ids(self, choices: list[Json], prompt_index: int, delta: Delta) -> list[Json]:
        """The last chunk of a delta has its tokens, and the first of a prompt has the prompt's."""
        choices[-1]["token_ids"] = delta.token_ids
        chunks = list(map(self._chunk, choices))
        if prompt_index not in self._prompts_sent:
            self._prompts_sent.add(prompt_index)
            holder = choices[0] if self.prompt_in_choices else chunks[0]
            holder.update(self._describe_prompt(prompt_index))
        return chunks

    def _best(self, outputs: list[CompletionOutput]) -> list[CompletionOutput]:
        """With `best_of`, the `n` choices with the highest logprob per token."""
        if len(outputs) <= self._n:
            return outputs
        return sorted(outputs, key=_mean_logprob, reverse=True)[: self._n]

    def _chunk(self, choice: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [choice])
        if self._include_usage:
            chunk["usage"] = self._running_usage.describe() if self._running_usage else None
        return chunk

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _final_usage(self) -> Json:
        choices = (choice for state in self.states for choice in state.output.outputs)
        return _describe_usage(self.usage, sum(choice.num_reasoning_tokens for choice in choices))


def _mean_logprob(output: CompletionOutput) -> float:
    return (output.cumulative_logprob or 0) / max(len(output.token_ids), 1)


def _describe_usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_generated_tokens,
        "total_tokens": usage.num_total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


class LogprobsFormatter:
    """Logprobs in the form of chat completions and responses. A token's bytes are listed once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = cache(lambda token: list(tokenizer.token_bytes(token)))

    def format(self, entries: Iterable[Logprobs]) -> list[Json]:
        return [self._position(entry) for entry in entries]

    def _position(self, entry: Logprobs) -> Json:
        chosen, *likeliest = map(self._token, entry.tokens, entry.logprobs, entry.texts)
        return {**chosen, "top_logprobs": likeliest}

    def _token(self, token: int, logprob: float, text: str) -> Json:
        return {"token": text, "logprob": logprob, "bytes": self._bytes(token)}


def effort_variables(effort: str | None) -> Json:
    """What chat templates call a reasoning effort."""
    if effort is None:
        return {}
    thinks = effort != "none"
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
