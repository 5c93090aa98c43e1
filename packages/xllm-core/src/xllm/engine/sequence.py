"""One choice of a request, as the scheduler sees it."""

import hashlib
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xllm.engine.messages import Request, Score
from xllm.engine.sampling import SamplingState
from xllm.params import PRIORITIES


class Guess(NamedTuple):
    position: int
    token: int


def _root_hash(salt: str | None) -> bytes:
    """What a first page's hash is chained to.

    It comes from another hash function than the pages', so no salt can pose as a run of pages.
    """
    return hashlib.blake2s(ascii(salt).encode()).digest()


class Sequence:
    def __init__(self, request: Request, choice: int) -> None:
        self.request, self.choice = request, choice
        self.tokens = array("i", request.prompt)
        self.longest = len(request.prompt) + request.max_tokens
        self.rank = request.params.offline, PRIORITIES[request.params.priority]
        """Lower goes first."""
        self.computed = 0
        """How many leading tokens have their keys and values in `pages`, once the steps launched so far have run."""
        self.in_flight: int | None = None
        """Set while the last token is a placeholder: its place among those that the device is sampling."""
        self.guesses: list[SamplingState] = []
        """While a step is put together, `tokens` may end in guesses. These are the states after each."""
        self.drafted = 0
        """As `computed`, for a draft model with a cache of its own."""
        self.published = 0
        """How many leading pages have been offered to the prefix cache."""
        self.pages = array("i")
        self.cached = 0
        """Prompt tokens that the prefix cache supplied, not counting those after a preemption."""
        self.preempted = self.finished = False
        self.sampling = SamplingState(request, choice)
        scored = request.params.prompt_logprobs is not None and choice == 0
        self.prompt_scores: list[Score] | None = [] if scored else None
        """Collected until the first event carries them off."""
        self.pooled_rows, self.pooled_sum = 0, np.zeros(())
        self._hashes: list[bytes] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def committed(self) -> int:
        return len(self.tokens) - (self.in_flight is not None)

    @property
    def pending(self) -> int:
        """Tokens to compute. One in flight that will be the last needs no computing."""
        length = len(self.tokens)
        return length - self.computed - (length >= self.longest and self.in_flight is not None)

    @property
    def first_needed(self) -> int:
        """The first position whose hidden state is still needed, which therefore cannot come from the cache."""
        if self.request.pooling == "mean":
            return self.pooled_rows
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)

    def sampling_after(self, position: int) -> SamplingState:
        """That of the last committed token, or of a guess."""
        return [self.sampling, *self.guesses][position - len(self.tokens)]

    def keep(self, length: int) -> None:
        """Drop the guesses beyond so many tokens."""
        del self.guesses[len(self.guesses) + length - len(self.tokens) :], self.tokens[length:]

    def guess(self, token: int) -> bool:
        """Append a guess, unless nothing could follow it."""
        if state := self.sampling_after(len(self.tokens) - 1).after(token):
            self.tokens.append(token)
            self.guesses.append(state)
        return state is not None

    def confirm(self, guess: Guess) -> bool:
        """If this is the token just committed, it has been computed already, and the next is in flight."""
        if stands := guess == (len(self.tokens) - 1, self.tokens[-1]):
            self.computed += 1
            self.tokens.append(0)
        return stands

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Stands for all tokens and images up to the end of that page, which must be full."""
        hashes = self._hashes
        for page in range(len(hashes), index + 1):
            start, end = page * page_size, (page + 1) * page_size
            images = b"".join(
                image.digest
                for image in self.request.images
                if image.rows[0] < end and start <= image.rows[-1]
            )
            parent = hashes[-1] if hashes else _root_hash(self.request.params.cache_salt)
            content = parent + self.tokens[start:end].tobytes() + images
            hashes.append(hashlib.sha256(content).digest())
        return hashes[index]

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        """`[3, tokens]`, for a request that has positions of its own."""
        given = self.request.positions
        assert given is not None
        later = np.arange(max(start, given.shape[1]), end, dtype=np.int32) + (
            given[:, -1].max() + 1 - given.shape[1]
        )
        return np.concatenate([given[:, start:end], np.tile(later, (3, 1))], axis=1)
