"""Beam search, by the rules of Transformers' `generate` with `early_stopping=False`.

It goes in rounds. Each beam is a sequence that computes one position, offers its likeliest next
tokens, and rests. Once all have done so, the best offers are the next round's beams.
"""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from xllm.engine.messages import Candidate, Request, Score, TokenEvent
from xllm.engine.sampling import SamplingState
from xllm.engine.sequence import Sequence
from xllm.errors import GenerationError

MAX_ROUND_MASK_SECONDS = 1.0
"""CPU time for the grammar masks of one round, during which the engine serves nobody."""


class Beam(NamedTuple):
    """A continuation of the prompt."""

    scores: tuple[Score, ...] = ()
    total: float = 0.0
    """The sum of its logprobs, after penalties and biases."""
    rank: int = 0
    """Among the beams of its round. It breaks ties, so that the order of steps does not."""


class Branch(NamedTuple):
    """A beam of the next round, which needs a sequence."""

    parent: Sequence
    token: int
    sampling: SamplingState
    beam: Beam


class _Offer(NamedTuple):
    """A beam and one more token. The least is the best."""

    loss: float
    parent_rank: int
    score: Score
    parent: Sequence


class BeamSearch:
    """The beams of one request."""

    def __init__(self, request: Request) -> None:
        assert request.params.beam_width
        self.request = request
        self.width = request.params.beam_width
        self.beams: dict[Sequence, Beam] = {}
        """Those of this round. The first round has only the prompt."""
        self._offers: list[_Offer] = []
        self._reported = 0
        self._finished: list[Beam] = []
        """The best first."""
        self._cached_tokens = 0
        self._prompt_scores: list[Score] | None = None

    def report(self, sequence: Sequence, score: Score | None, candidates: list[Candidate]) -> bool:
        """Take a beam's likeliest next tokens. True if that completes the round."""
        if not self.beams:
            self.beams[sequence] = Beam()
            self._cached_tokens = sequence.cached
            self._prompt_scores = sequence.prompt_scores
            sequence.prompt_scores = None

        beam = self.beams[sequence]
        top = score.top if score else []
        for token, logprob, edited in self._allowed(candidates):
            loss = -(beam.total + edited)
            self._offers.append(_Offer(loss, beam.rank, Score(token, logprob, top), sequence))
        self._reported += 1
        return self._reported == len(self.beams)

    def end_round(self) -> list[Branch]:
        """The next round's beams, or none if the search is over. Raises `GenerationError`."""
        offers = self._offers
        self._offers = []
        self._reported = 0

        ended = filter(self._is_end, heapq.nsmallest(self.width, offers))
        self._finished += [self._extended(offer) for offer in ended]
        self._finished = heapq.nlargest(self.width, self._finished, key=self._merit)

        best = heapq.nsmallest(self.width, [each for each in offers if not self._is_end(each)])
        if not best or not self._may_improve(self._extended(best[0])):
            return []
        return list(self._branches(best))

    def events(self) -> list[TokenEvent]:
        """The tokens of the best finished beams, as the request's choices."""
        request = self.request
        best = self._finished[: request.params.n]
        events = []
        for choice, beam in enumerate(best):
            events += [
                TokenEvent(request.id, choice, score.token, score, None, self._cached_tokens)
                for score in beam.scores
            ]
            last = events[-1]
            last.finish_reason = "stop" if last.token in request.stop_tokens else "length"
        if events:
            events[0].prompt_scores = self._prompt_scores
            events[0].choices = len(best)
        return events

    def _allowed(self, candidates: list[Candidate]) -> Iterator[Candidate]:
        """Under a grammar a beam ends only once, however many stop tokens the model has."""
        has_ended = False
        for candidate in candidates:
            is_stop = candidate.token in self.request.stop_tokens
            if candidate.edited > -math.inf and not (is_stop and has_ended):
                yield candidate
            has_ended |= is_stop and self.request.constraint is not None

    def _is_end(self, offer: _Offer) -> bool:
        is_longest = offer.parent.generated + 1 == self.request.max_tokens
        return is_longest or offer.score.token in self.request.stop_tokens

    def _extended(self, offer: _Offer, rank: int = 0) -> Beam:
        return Beam((*self.beams[offer.parent].scores, offer.score), -offer.loss, rank)

    def _merit(self, beam: Beam) -> float:
        return beam.total / math.pow(len(beam.scores), self.request.params.length_penalty)

    def _may_improve(self, best: Beam) -> bool:
        has_room = len(self._finished) < self.width
        return has_room or self._merit(best) > self._merit(self._finished[-1])

    def _branches(self, offers: list[_Offer]) -> Iterator[Branch]:
        mask_seconds = 0.0
        for rank, offer in enumerate(offers):
            sampling = offer.parent.sampling.fork()
            sampling.accept(offer.score.token)
            mask_seconds += sampling.mask_seconds
            if mask_seconds > MAX_ROUND_MASK_SECONDS:
                problem = f"their masks for one token took more than {MAX_ROUND_MASK_SECONDS:g} s"
                raise GenerationError(f"too many beams for this grammar: {problem}", "beam_width")
            yield Branch(offer.parent, offer.score.token, sampling, self._extended(offer, rank))
