"""What goes into the engine and what comes out. All of it is plain data."""

from typing import NamedTuple

from attrs import define, frozen

from xllm.outputs import FinishReason
from xllm.params import SamplingParams


@frozen(kw_only=True, eq=False)
class Request:
    """Made by `Admission`, so it is valid and nothing in it is left to a default."""

    id: str
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    stop_tokens: frozenset[int]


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
