"""One choice of a request, as the scheduler sees it."""

import hashlib
from array import array
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xllm.engine.messages import Request, Score
from xllm.engine.sampling import SamplingState

if TYPE_CHECKING:
    from xllm.engine.cache.states import SequenceState
    from xllm.engine.queues import Job


class DraftToken(NamedTuple):
    """A token that speculation proposes."""

    token: int
    state_after: SamplingState
    """The sequence takes this over if the token is accepted."""


class Sequence:
    """The tokens, KV pages and sampling state of one choice of a request."""

    def __init__(self, request: Request, choice: int, job: "Job") -> None:
        self.request = request
        self.choice = choice
        self.job = job
        self.finished = False
        self.adapter_slot = request.adapter.slot if request.adapter else 0

        self.tokens = array("i", request.prompt)
        self.is_beam = request.params.beam_width is not None
        self.max_length = len(request.prompt) + (1 if self.is_beam else request.max_tokens)
        """A beam gets one token at a time, so that nothing is computed ahead of its round."""
        self.in_flight: int | None = None
        """Set while the last token is a placeholder: its index among those being sampled."""
        self.sampling = SamplingState(request, choice)
        self.drafts: list[DraftToken] = []
        """While a step is built, `tokens` ends in these."""

        self.tables: list[array[int]] = []
        """Its page table in each cache group, while it runs."""
        self.state: SequenceState | None = None
        """Its recurrent state, while it runs, if the model has any."""
        self.capacity = 0
        """The leading tokens that every group has given pages."""
        self.computed = 0
        """The leading tokens whose KV is stored, once the steps scheduled so far have run."""
        self.draft_computed = 0
        """As `computed`, for a draft model with a cache of its own."""
        self.published = 0
        """How many leading pages have been offered to the prefix cache."""
        self.window_end = 0
        """How many pages were full when its sliding windows last moved on."""
        self.cached = 0
        """Prompt tokens that the prefix cache supplied, not counting those after a preemption."""
        self._hashes: list[bytes] = []

        self.was_preempted = False
        self.ticket = 0
        """Its number in the line for prefill. Lower came earlier."""
        self.backlog = 0
        """An estimate of the prompt tokens that its job has left."""
        self.last_step = 0
        """The number of the latest step that it was in."""
        self.first_token_time: float | None = None
        """Noted only if its later tokens have deadlines."""

        is_scored = request.params.prompt_logprobs is not None and choice == 0
        self.prompt_scores: list[Score] | None = [] if is_scored else None
        """Collected until the first event carries them off."""
        self.pooled_rows = 0
        self.pooled_sum = np.zeros(())

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def committed(self) -> int:
        """The tokens whose values the host knows."""
        return len(self.tokens) - (self.in_flight is not None)

    @property
    def pending(self) -> int:
        """The tokens to compute. One in flight that will be the last needs no computing."""
        length = len(self.tokens)
        if length >= self.max_length and self.in_flight is not None:
            length -= 1
        return length - self.computed

    @property
    def first_needed(self) -> int:
        """The first position whose hidden state is needed, and so cannot come from the cache."""
        if self.request.pooling == "mean":
            return self.request.pooled_from + self.pooled_rows
        if self.prompt_scores is not None:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    def image_cut_at(self, end: int) -> range | None:
        """The positions of the bidirectional image that a chunk with this end would split."""
        for image in self.request.images:
            if image.bidirectional and image.rows[0] < end <= image.rows[-1]:
                return range(int(image.rows[0]), int(image.rows[-1]) + 1)
        return None

    def estimate_backlog(self) -> None:
        self.backlog = self.pending * self.job.unfinished

    @property
    def latest_sampling(self) -> SamplingState:
        """The sampling state after all of `tokens`, draft tokens included."""
        return self.drafts[-1].state_after if self.drafts else self.sampling

    def add_draft(self, token: int) -> bool:
        """Append a draft token, unless nothing could follow it."""
        state = self.latest_sampling.after(token)
        if state is None:
            return False
        self.tokens.append(token)
        self.drafts.append(DraftToken(token, state))
        return True

    def take_drafts(self) -> list[DraftToken]:
        """Remove the draft tokens, once the step that verifies them is built."""
        drafts = self.drafts
        self.drafts = []
        del self.tokens[len(self.tokens) - len(drafts) :]
        return drafts

    def accept_draft(self, draft: DraftToken, next_sample: int) -> None:
        """The token just committed was this draft token: it is computed, and has a successor."""
        self.sampling = draft.state_after
        self.computed += 1
        self.tokens.append(0)
        self.in_flight = next_sample

    def branch_from(self, parent: "Sequence", token: int, sampling: SamplingState) -> None:
        """Become the beam that has the tokens of `parent`, which may be itself, and one more."""
        self.tokens = parent.tokens + array("i", [token])
        self._hashes = parent._hashes[:]
        self.max_length = len(self.tokens) + 1
        self.sampling = sampling
        self.prompt_scores = None

    def page_hashes(self, pages: int, page_size: int) -> list[bytes]:
        """Digests of salt, adapter, tokens and images up to the end of each of so many pages."""
        hashes = self._hashes
        for page in range(len(hashes), pages):
            start = page * page_size
            end = start + page_size
            parent = hashes[-1] if hashes else _root_hash(self.request)
            content = parent + self.tokens[start:end].tobytes()
            for image in self.request.images:
                if image.rows[0] < end and start <= image.rows[-1]:
                    content += image.digest
            hashes.append(hashlib.sha256(content).digest())
        return hashes

    @property
    def rope_shift(self) -> int:
        """An output token's position for RoPE less its index, which differ under M-RoPE."""
        of_prompt = self.request.positions
        if of_prompt is None:
            return 0
        return int(of_prompt[:, -1].max() + 1 - of_prompt.shape[1])

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        """The M-RoPE positions, `[3, tokens]`, of a request that brings its own."""
        of_prompt = self.request.positions
        assert of_prompt is not None
        prompt_length = of_prompt.shape[1]
        of_output = np.arange(max(start, prompt_length), end, dtype=np.int32) + self.rope_shift
        return np.concatenate([of_prompt[:, start:end], np.tile(of_output, (3, 1))], axis=1)


def _root_hash(request: Request) -> bytes:
    """What a first page's hash is chained to.

    It comes from another hash function than the pages', so no salt can pose as a run of pages.
    """
    adapter = request.adapter.digest if request.adapter else None
    return hashlib.blake2s(ascii((request.params.cache_salt, adapter)).encode()).digest()
