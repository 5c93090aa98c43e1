"""What goes into the engine and what comes out."""

from typing import Literal, NamedTuple, Protocol

import numpy as np
from attrs import define, frozen
from numpy.typing import NDArray

from xllm.outputs import FinishReason
from xllm.params import SamplingParams


class Constraint(Protocol):
    """A grammar in some state."""

    @property
    def mask(self) -> bytes | None:
        """A bit for each token that may come next, in little-endian 32-bit words. `None` is all."""

    def fork(self) -> "Constraint": ...

    def advance(self, token: int) -> None:
        """Raises `GenerationError` if the grammar cannot go on."""


class EncodedImage(NamedTuple):
    """An image of a prompt, as the vision tower has encoded it."""

    digest: bytes
    rows: NDArray[np.intp]
    """Where its tokens stand in the prompt."""
    features: NDArray[np.float32]
    """As `Vision.encode` gives them."""
    bidirectional: bool = False
    """Whether its tokens, which are then consecutive, see each other. No step may split them."""

    def within(self, start: int, end: int) -> slice:
        """Those of its tokens that stand in this part of the prompt."""
        return slice(*np.searchsorted(self.rows, (start, end)).tolist())


class ImageSlot(NamedTuple):
    """Where an image that the engine holds goes in a prompt."""

    handle: int
    rows: NDArray[np.intp]


@frozen
class LoadedAdapter:
    """A LoRA adapter that the engine holds."""

    slot: int
    digest: str
    """Of its content. Only requests with equal digests share cached pages."""


class AudioWindow(NamedTuple):
    """What a request to a speech model hears. Those of one call with one id share its encoding."""

    id: bytes
    frames: NDArray[np.float32]
    """`[frames, mel bins]`."""
    rules: Literal["text", "timestamps"] | None = None
    """The form of transcript that the request's tokens must have."""
    is_needed_again: bool = False
    """Whether a later call will name it, so that its encoding is worth keeping."""


class CrossPages(NamedTuple):
    """Where the keys and values of an encoder's output are, for cross-attention."""

    pages: NDArray[np.int32]
    rows: int


@frozen(kw_only=True, eq=False)
class Request:
    """A prompt to run. `Admission` makes it, so it is valid and leaves nothing to a default."""

    id: str
    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    stop_tokens: frozenset[int]
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Those of `params`, as tokens."""
    adapter: LoadedAdapter | None = None
    constraint_handle: int | None = None
    image_slots: tuple[ImageSlot, ...] = ()
    audio: AudioWindow | None = None
    positions: NDArray[np.int32] | None = None
    """`[3, prompt]`, for M-RoPE. The output counts on from the highest."""
    pooling: Literal["last", "mean"] | None = None
    """Return the prompt's hidden states, pooled so, instead of tokens. An encoder pools its way."""
    pooled_from: int = 0
    """The tokens before this one are not pooled."""
    second_text: int = 0
    """For an encoder: where the tokens of type 1 begin, if it has any."""

    # What the handles name. The engine's side fills these in, so no message carries them.
    constraint: Constraint | None = None
    images: tuple[EncodedImage, ...] = ()
    cross_pages: CrossPages | None = None


class Score(NamedTuple):
    """A token's logprob, and the likeliest tokens in its place with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Candidate(NamedTuple):
    """A token that a beam may go on with."""

    token: int
    logprob: float
    edited: float
    """The logprob after penalties and biases. Minus infinity if the token is ruled out."""


@define
class TokenEvent:
    """What one step has produced for one choice."""

    request_id: str
    choice: int
    token: int | None = None
    """`None` if the request only scores its prompt, or has failed."""
    score: Score | None = None
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    prompt_scores: list[Score] | None = None
    """On a choice's first event, from the second prompt token on."""
    pooled: NDArray[np.float64] | None = None
    error: str | None = None
    """Ends the whole request."""
    error_field: str | None = None
    """The request's own field that is at fault, if one is."""
    choices: int | None = None
    """On the first event of a beam search: how many it has found, which may be fewer than `n`."""
