"""What goes into the engine and what comes out."""

from typing import NamedTuple, Protocol

from attrs import define, frozen

from xllm.outputs import FinishReason
from xllm.params import SamplingParams


class Constraint(Protocol):
    """A grammar in some state."""

    @property
    def mask(self) -> bytes:
        """A bit for each token that may come next, in little-endian 32-bit words."""

    def fork(self) -> "Constraint": ...

    def advance(self, token: int) -> None:
        """Raises `GenerationError` if the grammar cannot go on."""


@frozen(kw_only=True, eq=False)
class Request:
    """Made by `Admission`, so it is valid and nothing in it is left to a default."""

    id: str
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    stop_tokens: frozenset[int]
    constraint: Constraint | None = None


class Score(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


@define
class TokenEvent:
    request_id: str
    choice: int
    token: int | None = None
    """`None` if the request only scores its prompt, or has failed."""
    score: Score | None = None
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    prompt_scores: list[Score] | None = None
    """On a choice's first event, from the second prompt token on."""
    error: str | None = None
    """Ends the whole request."""
