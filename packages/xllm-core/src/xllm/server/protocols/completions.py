"""`/v1/completions`."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Annotated, Any, NamedTuple

from attrs import define
from pydantic import StrictInt

from xllm.frontend.input_processor import MAX_REQUEST_TOKENS, process_list
from xllm.frontend.output_processor import RequestState
from xllm.frontend.text.detokenizer import Detokenizer
from xllm.frontend.text.tokenizer import Tokenizer
from xllm.outputs import CompletionOutput, Delta, Logprobs
from xllm.server.errors import Json
from xllm.server.protocols.base import Served
from xllm.server.protocols.fields import at_most
from xllm.server.protocols.limits import MAX_SEQUENCES, RequestBudget
from xllm.server.protocols.openai import ChoicesBody, ChoicesReply

DEFAULT_MAX_TOKENS = 16
_LOGPROBS_IN_A_CHUNK = 4096

Tokens = Annotated[list[StrictInt], at_most(MAX_REQUEST_TOKENS)]
Prompts = str | Tokens | Annotated[list[str | Tokens], at_most(MAX_SEQUENCES)]


def listed(given: Any) -> list[str | list[int]]:
    """One prompt or several, as a list."""
    single = not given or isinstance(given, str) or isinstance(given[0], int)
    return [given] if single else given


class CompletionBody(ChoicesBody):
    """A request to continue one or more prompts."""

    prompt: Prompts = ""
    token_ids: Tokens = []
    """Takes the place of `prompt`."""
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    def reply(self, served: Served, request_id: str) -> "CompletionReply":
        processor = served.input_processor
        prompts = listed(self.token_ids or self.prompt)
        max_tokens = DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        params = self.choice_params(max_tokens, self.logprobs, self.logprobs if self.echo else None)
        params = params.with_defaults(processor.admission.sampling_defaults)  # so all share them

        budget = RequestBudget(params, len(prompts))

        def admit(prompt: str | list[int]) -> RequestState:
            state = processor.completion(prompt, params, add_special_tokens=self.add_special_tokens)
            budget.add(state)
            return state

        states = process_list("prompt", prompts, admit, token_limit=MAX_REQUEST_TOKENS)
        return CompletionReply(f"cmpl-{request_id}", served, states, self)


class _Row(NamedTuple):
    """One token's logprobs. The reply has a list of each, under these names."""

    tokens: str
    token_logprobs: float | None
    top_logprobs: dict[str, float] | None
    text_offset: int


@define
class _Scorer:
    """Describes tokens in turn, keeping count of where each starts in the text."""

    name: Callable[[int], str]
    text: Detokenizer
    offset: int

    def row(self, token: int, entry: Logprobs | None) -> _Row:
        start = self.offset
        self.offset += len(self.text.push(token))
        if entry is None:
            return _Row(self.name(token), None, None, start)
        top = dict(zip(map(self.name, entry.tokens), entry.logprobs, strict=True))
        return _Row(self.name(token), entry.logprobs[0], top, start)


class CompletionReply(ChoicesReply):
    """A text completion. The choices of a prompt share its text and its logprobs."""

    whole_object = "text_completion"
    chunk_object = "text_completion"
    prompt_in_choices = True

    def __init__(
        self, reply_id: str, served: Served, states: list[RequestState], body: CompletionBody
    ) -> None:
        super().__init__(reply_id, served.name, states, body)
        self._body = body
        self._tokenizer = served.input_processor.tokenizer
        self._token_name = cache(partial(_token_name, self._tokenizer))
        self._prompts = self._prompt_texts()
        self._prompt_rows: dict[int, list[_Row]] = {}
        self._scorers: dict[tuple[int, int], _Scorer] = {}
        self._echoed: set[tuple[int, int]] = set()

    def streamed_choices(self, prompt_index: int, delta: Delta) -> Iterator[Json]:
        if self._body.echo and (prompt_index, delta.index) not in self._echoed:
            self._echoed.add((prompt_index, delta.index))
            yield from self._streamed_echo(prompt_index, delta.index)

        has_tokens = self._body.logprobs is not None or self._body.return_token_ids
        if delta.text or delta.finish_reason or has_tokens:
            yield self._choice(prompt_index, delta, delta.text, self._rows(prompt_index, delta))

    def whole_choice(self, prompt_index: int, output: CompletionOutput) -> Json:
        text = output.text
        rows = self._rows(prompt_index, output)
        if self._body.echo:
            if prompt_index not in self._prompt_rows:
                self._prompt_rows[prompt_index] = list(self._score_prompt(prompt_index))
            text = self._prompts[prompt_index] + text
            rows = self._prompt_rows[prompt_index] + rows
        return self._choice(prompt_index, output, text, rows)

    def _streamed_echo(self, prompt_index: int, index: int) -> Iterator[Json]:
        """The prompt, with its logprobs in chunks small enough to hold up no other stream."""
        no_tokens = Delta(index, "", [])
        rows = self._score_prompt(prompt_index)
        size = _LOGPROBS_IN_A_CHUNK // ((self._body.logprobs or 0) + 1)

        yield self._choice(prompt_index, no_tokens, self._prompts[prompt_index], islice(rows, size))
        while more := list(islice(rows, size)):
            yield self._choice(prompt_index, no_tokens, "", more)

    def _choice(
        self, prompt_index: int, piece: Delta | CompletionOutput, text: str, rows: Iterable[_Row]
    ) -> Json:
        return {
            "index": prompt_index * self._body.n + piece.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else _columns(list(rows)),
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }

    def _prompt_texts(self) -> list[str]:
        """Each prompt as text, if it is echoed or if offsets count from its end."""
        if not self._body.echo and self._body.logprobs is None:
            return []
        outputs = [state.output for state in self.states]
        return [each.prompt or self._tokenizer.decode(each.prompt_token_ids) for each in outputs]

    def _score_prompt(self, prompt_index: int) -> Iterator[_Row]:
        output = self.states[prompt_index].output
        if output.prompt_logprobs is None:
            return iter(())

        tokenizer = self._tokenizer
        prompt = self._prompts[prompt_index]
        special = tokenizer.special_tokens & set(output.prompt_token_ids)
        added = {token for token in special if tokenizer.token_text(token) not in prompt}
        scorer = _Scorer(self._token_name, Detokenizer(tokenizer, [], added), 0)
        return map(scorer.row, output.prompt_token_ids, output.prompt_logprobs)

    def _rows(self, prompt_index: int, piece: Delta | CompletionOutput) -> list[_Row]:
        if self._body.logprobs is None:
            return []

        key = (prompt_index, piece.index)
        if key not in self._scorers:
            tokenizer = self._tokenizer
            hidden = tokenizer.special_tokens if self._body.skip_special_tokens else ()
            text = Detokenizer(tokenizer, self.states[prompt_index].request.prompt, hidden)
            self._scorers[key] = _Scorer(self._token_name, text, len(self._prompts[prompt_index]))
        return list(map(self._scorers[key].row, piece.token_ids, piece.logprobs or ()))


def _columns(rows: list[_Row]) -> Json:
    return {name: [row[column] for row in rows] for column, name in enumerate(_Row._fields)}


def _token_name(tokenizer: Tokenizer, token: int) -> str:
    """Names are keys, so those of tokens that are not whole characters must differ too."""
    raw = tokenizer.token_bytes(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
