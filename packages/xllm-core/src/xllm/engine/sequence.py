"""One choice of a request, as the scheduler sees it."""

import hashlib
from array import array

from xllm.engine.request import Request, Score
from xllm.engine.sampling import SamplingState
from xllm.params import PRIORITIES


class Sequence:
    def __init__(self, request: Request, choice: int) -> None:
        self.request, self.choice = request, choice
        self.tokens = array("i", request.prompt)
        self.rank = request.params.offline, PRIORITIES[request.params.priority]
        """Lower goes first."""
        self.computed = 0
        """How many leading tokens have their keys and values in `pages`, once the steps launched so far have run."""
        self.in_flight: int | None = None
        """Set while the last token is a placeholder: its place among those that the device is sampling."""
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
        ending = self.in_flight is not None and self.generated >= self.request.max_tokens
        return len(self.tokens) - self.computed - ending

    @property
    def first_needed(self) -> int:
        """The first position whose logits are still needed, which therefore cannot come from the cache."""
        return len(self.tokens) - 1 if self.prompt_scores is None else len(self.prompt_scores)

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Stands for all tokens up to the end of that page, which must be full."""
        hashes = self._hashes
        for page in range(len(hashes), index + 1):
            tokens = self.tokens[page * page_size : (page + 1) * page_size]
            hashes.append(hashlib.sha256((hashes[-1] if hashes else b"") + tokens.tobytes()).digest())
        return hashes[index]
