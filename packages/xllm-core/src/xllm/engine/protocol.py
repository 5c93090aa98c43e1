"""The plain messages between an `EngineClient` and its engine.

A client sends commands, which get no answer, and questions. The engine sends reports.
"""

import random
from typing import Any, Generic, NamedTuple, TypeVar

from attrs import frozen

from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.messages import Request, TokenEvent
from xllm.engine.stats import EngineStats, ModelSize

Answer = TypeVar("Answer")


class ImageMarkers(NamedTuple):
    """What stands for an image in a prompt."""

    placeholder: str
    """What the chat template writes."""
    token: int
    """The token whose embedding a row of the image's features replaces."""


@frozen(kw_only=True)
class EngineInfo:
    """All that the frontend must know of an engine that has started."""

    config: EngineConfig
    """With nothing left open."""
    backend: str
    device: str
    activation_dtype: str
    model_size: ModelSize
    vocab_size: int
    context: int
    pool_tokens: int
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    images: ImageMarkers | None
    audio_windows: int = 0
    """How many a speech model runs as one batch."""

    def admission(self) -> Admission:
        return Admission(
            vocab_size=self.vocab_size,
            context=self.context,
            pool_tokens=self.pool_tokens,
            eos_tokens=self.eos_tokens,
            sampling_defaults=self.sampling_defaults,
            seeds=random.Random(self.config.random_seed),
        )


# Commands


class Submit(NamedTuple):
    """Start requests, which get one fair share of the engine between them."""

    requests: list[Request]


class Abort(NamedTuple):
    """End some requests, or one choice of each."""

    request_ids: list[str]
    choice: int | None


class Release(NamedTuple):
    """No further request will name this handle."""

    handle: int


class GiveUp(NamedTuple):
    """The client has given the engine up, and any other ranks should hear why."""

    reason: str


class Freeze(NamedTuple):
    """Stop running steps, or go on. Requests keep their state."""

    is_frozen: bool


Command = Submit | Abort | Release | GiveUp | Freeze


# Reports


class StepEvents(NamedTuple):
    """What one step has produced."""

    events: list[TokenEvent]
    finished: list[str]
    """The requests that will get no more events."""


class Stopped(NamedTuple):
    """The engine runs no more steps."""

    reason: str


Report = StepEvents | Stopped


# Questions, and their answers


class Question(Generic[Answer]):
    """A message that gets an answer. It may take long, and never runs on the stepping thread."""


class Done(NamedTuple):
    """An answer with nothing to say."""


@frozen
class GetStats(Question[EngineStats]):
    """The only question that an engine still answers once it has stopped."""


@frozen
class WarmUpGrammars(Question[Done]):
    """Do the slow part of the first grammar now, since it would stall every stream."""


@frozen
class LoadAdapter(Question[Done]):
    """Read a LoRA adapter into a slot that no unfinished request has, between two steps."""

    slot: int
    path: str


class ReasoningRule(NamedTuple):
    """The reasoning that may come before a constrained answer."""

    opener: str
    closer: str
    already_open: bool
    budget: int | None


class ConstraintFacts(NamedTuple):
    """What the reader of a constrained reply must know."""

    may_reason: bool
    """False if the grammar holds from the first token."""


@frozen(kw_only=True)
class HoldConstraint(Question[ConstraintFacts]):
    """Compile a grammar, a rule for reasoning or both, and hold the result under a handle."""

    field: str = ""
    """Which part of the request to blame for the grammar."""
    lark: str | None = None
    may_be_gbnf: bool = False
    catalogue: tuple[str, ...] = ()
    """In place of a grammar: the items that a beam search chooses from."""
    reasoning: ReasoningRule | None = None


class TokenCount(NamedTuple):
    """How many tokens an image becomes."""

    tokens: int


@frozen
class CountImageTokens(Question[TokenCount]):
    """For an image of this size, which need not be decoded."""

    field: str
    width: int
    height: int


class ImageFacts(NamedTuple):
    """How an image goes into a prompt."""

    text: str
    """Takes the place of its placeholder."""
    grid: tuple[int, int] | None
    """The rows and columns of its tokens, if the model has M-RoPE."""


@frozen
class DescribeImage(Question[ImageFacts]):
    """Decode an image file. The vision tower does not run."""

    field: str
    content: bytes


@frozen
class HoldImage(Question[ImageFacts]):
    """Decode an image file, and hold it under a handle, for one request."""

    field: str
    content: bytes
    cache_salt: str | None


def plain_salt(cache_salt: str | None) -> str | None:
    """A salt that a message can carry, even with lone surrogates. Different ones stay different."""
    return None if cache_salt is None else ascii(cache_salt)
