"""The `deadline` strategy: which prompts go first, and how many of their tokens a step takes."""

import heapq
import math
from collections.abc import Callable, Iterable

from xllm.engine.sequence import Sequence

_SLACK_SHARE = 0.5  # of the time until a stream's next token is due, that a step may take
_HOPELESS_TOKENS = 4  # a stream that is so far behind no longer holds prompts back
_LEAST_BUDGET_SHARE = 8  # prompts always keep one part in so many of their budget
_MEMORY = 0.8  # the weight that earlier steps keep in the estimate of speed, with each new one


class Deadlines:
    """Plans steps by their sequences' deadlines, and by the time that recent steps took."""

    def __init__(self, clock: Callable[[], float], uncached: Callable[[Sequence], int]) -> None:
        """`uncached` gives the tokens of a prompt that have yet to be computed."""
        self._clock = clock
        self._uncached = uncached
        self._now = 0.0
        self._step_tokens = 0
        """Of prompts, in the latest step."""
        self._seconds = 0.0
        self._tokens = 0.0
        """These two are fading sums over the steps with prompts."""

    def start_step(self) -> None:
        now = self._clock()
        if self._step_tokens:
            self._seconds = self._seconds * _MEMORY + now - self._now
            self._tokens = self._tokens * _MEMORY + self._step_tokens
        self._now = now
        self._step_tokens = 0

    def count_prompt_tokens(self, count: int) -> None:
        self._step_tokens += count

    def forget_step(self) -> None:
        """The engine has been idle since the latest step, so that one cannot be timed."""
        self._step_tokens = 0

    def urgent(self, prompts: Iterable[Sequence]) -> list[Sequence]:
        """As many as can all meet their deadlines, the earliest first (Moore-Hodgson).

        Earliest first alone would spend an overloaded engine on prompts that end up late anyway.
        """
        dues = {sequence: due for sequence in prompts if self._now < (due := _due(sequence))}
        ordered = sorted((each for each in dues if dues[each] < math.inf), key=dues.__getitem__)

        taken: list[tuple[int, int]] = []  # a heap, the longest first
        tokens = 0
        for index, sequence in enumerate(ordered):
            length = self._uncached(sequence)
            heapq.heappush(taken, (-length, index))
            tokens += length
            if self._now + tokens * self._seconds_per_token > dues[sequence]:
                tokens += heapq.heappop(taken)[0]
        return [ordered[index] for index in sorted(index for _, index in taken)]

    def prompt_budget(self, decoding: list[Sequence], budget: int) -> int:
        """As much of a budget as keeps these streams on time."""
        slack = min(map(self._slack, decoding), default=math.inf)
        if slack == math.inf or not self._seconds_per_token:
            return budget
        affordable = int(slack * _SLACK_SHARE / self._seconds_per_token)
        return min(budget, max(affordable, budget // _LEAST_BUDGET_SHARE, 1))

    @property
    def _seconds_per_token(self) -> float:
        """For a token of a prompt, with its share of all else that its step does."""
        return self._seconds / self._tokens if self._tokens else 0.0

    def _slack(self, sequence: Sequence) -> float:
        """The seconds until a stream's next token is due. Notes when its first one came."""
        interval = _seconds(sequence.request.params.tpot_slo_ms)
        if interval == math.inf or not sequence.generated or sequence.is_beam:
            return math.inf
        if sequence.first_token_time is None:
            sequence.first_token_time = self._now
        slack = sequence.first_token_time + sequence.generated * interval - self._now
        return slack if slack > -_HOPELESS_TOKENS * interval else math.inf


def _due(sequence: Sequence) -> float:
    """When a prompt must be computed by. A beam search shows no token before its last."""
    params = sequence.request.params
    allowed = _seconds(params.ttlt_slo_ms)
    if not sequence.generated or sequence.is_beam:
        allowed = min(allowed, _seconds(params.ttft_slo_ms))
    due = sequence.job.arrival + allowed
    if sequence.first_token_time is None:
        return due
    return min(due, sequence.first_token_time + sequence.generated * _seconds(params.tpot_slo_ms))


def _seconds(milliseconds: float | None) -> float:
    return math.inf if milliseconds is None else milliseconds / 1000
