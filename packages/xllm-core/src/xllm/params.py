"""How a request chooses its tokens and when it stops."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import Attribute, evolve, field, frozen

from xllm.checks import FLAG, TEXT, Check, integer, number, one_of
from xllm.errors import RequestError

MAX_CHOICES = 128
MAX_BEAMS = MAX_CHOICES
MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_LOGIT_BIASES = 65_536
MAX_CHOICE_STRINGS = 100_000

PRIORITIES = {"HIGH": 0, "NORMAL": 1, "DEFAULT": 1, "LOW": 2}
SCHEDULING = ("priority", "offline", "ttft_slo_ms", "tpot_slo_ms", "ttlt_slo_ms")
"""The parameters that change when a request runs, and not what it gives."""
GRAMMARS = ("json_schema", "regex", "choice", "grammar")
"""The parameters that constrain the output. A request has at most one."""

NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
"""The parameters that a checkpoint may give defaults for, and their values if it does not."""


def _parameter(default: object, check: Check, **options: Any) -> Any:
    """A field whose value must pass the check, or be `None` if that is its default."""
    if default is None:
        check = check.or_none()

    def validate(params: object, attribute: "Attribute[Any]", value: object) -> None:
        if problem := check.problem(value):
            raise RequestError(attribute.name, problem)

    return field(default=default, validator=validate, **options)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    return tuple(value)


def _copied(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def _copied_schema(value: Any) -> Any:
    try:
        return copy.deepcopy(_copied(value))
    except RecursionError:
        raise RequestError("json_schema", "is nested too deeply") from None


def _copied_list(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _is_stop_string(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_STOP_LENGTH


def _is_word(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and len(value) <= MAX_BAD_WORD_LENGTH


def _is_logit_bias(value: object) -> bool:
    if not isinstance(value, dict) or len(value) > MAX_LOGIT_BIASES:
        return False
    return all(map(_TOKEN.accepts, value)) and all(map(_BIAS.accepts, value.values()))


def _is_choice(value: object) -> bool:
    if not isinstance(value, tuple) or not 0 < len(value) <= MAX_CHOICE_STRINGS:
        return False
    return all(map(TEXT.accepts, value))


_TOKEN = integer(0)
_BIAS = number(-100, 100)
_DEADLINE = number(0, 2**31 - 1, above=True)
_STOP = Check(
    f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
    lambda stop: len(stop) <= MAX_STOP_STRINGS and all(map(_is_stop_string, stop)),
)
_STOP_TOKENS = Check(
    f"at most {MAX_STOP_TOKENS} token ids",
    lambda ids: len(ids) <= MAX_STOP_TOKENS and all(map(_TOKEN.accepts, ids)),
)
_BAD_WORDS = Check(
    f"at most {MAX_BAD_WORDS} words of 1 to {MAX_BAD_WORD_LENGTH} characters",
    lambda words: len(words) <= MAX_BAD_WORDS and all(map(_is_word, words)),
)
_LOGIT_BIAS = Check(
    f"a mapping from at most {MAX_LOGIT_BIASES} token ids to numbers from -100 to 100",
    _is_logit_bias,
)
_SCHEMA = Check(
    "a JSON schema, as a mapping or as text", lambda schema: isinstance(schema, Mapping | str)
)
_CHOICE = Check(f"a list of 1 to {MAX_CHOICE_STRINGS} strings", _is_choice)


@frozen(kw_only=True)
class StructuredOutputsParams:
    """vLLM's form of the parameters that constrain the output."""

    json: Mapping[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None

    def as_parameters(self) -> dict[str, Any]:
        """The one that is set, under its name in `SamplingParams`."""
        options = [
            ("json_schema", self.json),
            ("json_schema", {"type": "object"} if self.json_object else None),
            *((name, getattr(self, name)) for name in ("regex", "choice", "grammar")),
        ]
        given = [(name, value) for name, value in options if value is not None]
        if len(given) != 1:
            problem = "must have one of json, json_object, regex, choice and grammar"
            raise RequestError("structured_outputs", problem)
        return dict(given)


_STRUCTURED = Check(
    "a StructuredOutputsParams", lambda value: isinstance(value, StructuredOutputsParams)
)


@frozen(kw_only=True)
class SamplingParams:
    """How a request samples and when it stops.

    Of the first five, those left at `None` take the checkpoint's default.
    """

    temperature: float | None = _parameter(None, number(0, 100))
    """0 is greedy."""
    top_p: float | None = _parameter(None, number(0, 1))
    top_k: int | None = _parameter(None, integer(-1, 2**31 - 1))
    """0 and -1 keep all tokens."""
    min_p: float | None = _parameter(None, number(0, 1))
    repetition_penalty: float | None = _parameter(None, number(0.01, 100))
    """On the tokens of the prompt and the output. The next two look at the output only."""
    presence_penalty: float = _parameter(0.0, number(-2, 2))
    frequency_penalty: float = _parameter(0.0, number(-2, 2))
    logit_bias: Mapping[int, float] | None = _parameter(None, _LOGIT_BIAS, converter=_copied)
    seed: int | None = _parameter(None, integer(-(2**63), 2**64 - 1))
    beam_width: int | None = _parameter(None, integer(1, MAX_BEAMS))
    """Search with so many beams instead of sampling. The choices are the best `n` of them."""
    length_penalty: float = _parameter(1.0, number(-10, 10))
    """Beams are ranked by their logprob over their length to this power."""
    n: int = _parameter(1, integer(1, MAX_CHOICES))
    max_tokens: int | None = _parameter(None, integer(0))
    """`None` goes on to the end of the context. 0 only scores the prompt."""
    clamp_max_tokens: bool = _parameter(False, FLAG)
    """Stop where the context is full, rather than refuse a `max_tokens` that goes beyond it."""
    min_tokens: int = _parameter(0, integer(0))
    stop: Collection[str] = _parameter((), _STOP, converter=_as_tuple)
    stop_token_ids: Collection[int] = _parameter((), _STOP_TOKENS, converter=_as_tuple)
    bad_words: Collection[str] = _parameter((), _BAD_WORDS, converter=_as_tuple)
    """The last token of each is ruled out where it would complete the word."""
    ignore_eos: bool = _parameter(False, FLAG)
    logprobs: int | None = _parameter(None, integer(0, MAX_LOGPROBS))
    """Report each token's logprob, and this many of the likeliest tokens in its place."""
    prompt_logprobs: int | None = _parameter(None, integer(0, MAX_LOGPROBS))
    skip_special_tokens: bool = _parameter(True, FLAG)
    include_stop_str_in_output: bool = _parameter(False, FLAG)
    json_schema: Mapping[str, Any] | str | None = _parameter(
        None, _SCHEMA, converter=_copied_schema
    )
    regex: str | None = _parameter(None, TEXT)
    choice: Sequence[str] | None = _parameter(None, _CHOICE, converter=_copied_list)
    grammar: str | None = _parameter(None, TEXT)
    """In Lark or GBNF."""
    structured_outputs: StructuredOutputsParams | None = _parameter(None, _STRUCTURED)  # noqa: RUF009
    """Another way to give one of the four above. It moves there, and is then `None`."""
    priority: str = _parameter("DEFAULT", one_of(*PRIORITIES))
    offline: bool = _parameter(False, FLAG)
    """Use only what online requests leave over."""
    ttft_slo_ms: float | None = _parameter(None, _DEADLINE)
    """For the `deadline` strategy: the time to the first token."""
    tpot_slo_ms: float | None = _parameter(None, _DEADLINE)
    """Likewise the mean time for each token after that."""
    ttlt_slo_ms: float | None = _parameter(None, _DEADLINE)
    """Likewise the time to the last token."""
    cache_salt: str | None = _parameter(None, TEXT)
    """Requests share cached pages only if their salts are equal."""
    thinking_token_budget: int | None = _parameter(None, integer(0))
    """The most tokens of reasoning, after which the model must answer."""

    def __attrs_post_init__(self) -> None:
        given = [name for name in GRAMMARS if getattr(self, name) is not None]
        if self.structured_outputs:
            given.append("structured_outputs")
        if len(given) > 1:
            raise RequestError(given[1], f"cannot be combined with {given[0]}")

        if self.structured_outputs:
            checked = SamplingParams(**self.structured_outputs.as_parameters())
            for name in (*GRAMMARS, "structured_outputs"):
                object.__setattr__(self, name, getattr(checked, name))
        self._check_beams()

    def _check_beams(self) -> None:
        if self.beam_width is None:
            if self.length_penalty != 1:
                raise RequestError("length_penalty", "is only for beam search")
        elif self.n > self.beam_width:
            raise RequestError("n", f"is {self.n}, but there are only {self.beam_width} beams")
        elif self.stop:
            raise RequestError("stop", "cannot be combined with beam search; use stop_token_ids")
        elif self.max_tokens == 0:
            raise RequestError("max_tokens", "must be at least 1 in a beam search")

    @property
    def num_sequences(self) -> int:
        """The most that the request runs at one time."""
        return self.beam_width or self.n

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        unset = [name for name in NEUTRAL if getattr(self, name) is None]
        if not unset:
            return self
        return evolve(self, **{name: defaults.get(name, NEUTRAL[name]) for name in unset})


@frozen(init=False)
class BeamSearchParams(SamplingParams):
    """`SamplingParams` for a beam search that returns every beam, with its logprobs."""

    def __init__(
        self,
        beam_width: int = 1,
        max_tokens: int | None = 16,
        *,
        num_return_sequences: int | None = None,
        **others: Any,
    ) -> None:
        n = beam_width if num_return_sequences is None else num_return_sequences
        defaults: dict[str, Any] = {"n": n, "logprobs": 0}
        super().__init__(beam_width=beam_width, max_tokens=max_tokens, **defaults | others)


class LoRARequest(NamedTuple):
    """The LoRA adapter that a request runs with. With a path, it is loaded on first use."""

    lora_name: str
    lora_int_id: int = 0
    """Taken for vLLM's sake. The name and the path tell adapters apart."""
    lora_path: str | os.PathLike[str] = ""
