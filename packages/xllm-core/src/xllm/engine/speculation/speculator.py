"""Decides in each step who guesses and how much, by what gives the most tokens per second."""

import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from attrs import define, field

from xllm.engine.mask_budget import affordable_drafts
from xllm.engine.scheduler import Chunk, Scheduler
from xllm.engine.sequence import Sequence
from xllm.engine.speculation.estimates import Acceptance, Curve
from xllm.engine.speculation.proposers import Offer, Proposer
from xllm.engine.stats import DeviceStats

MOST_SEQUENCES = 64
"""With more in a step, no device has arithmetic to spare."""
_MARGIN = 1.03
_TRIAL_SHARE = (
    0.005  # of all time, what a proposer that does not seem to pay may waste on finding out
)


class _Account:
    def __init__(self, name: str, proposer: Proposer) -> None:
        self.name, self.proposer = name, proposer
        self.acceptance = cache(lambda offer: Acceptance(offer.chance))
        self.corrections: dict[int, float] = {}
        """Of the proposer's cost, by the bit length of the number of sequences."""
        self.credit = 0.0
        """Seconds that it may waste."""


class _Plan(NamedTuple):
    account: _Account
    offers: dict[Sequence, Offer]
    counts: dict[Sequence, int]
    speedup: float = 1.0
    waste: float = 0.0


@define(kw_only=True)
class Speculator:
    scheduler: Scheduler
    proposers: dict[str, Proposer]
    most: int
    """Guesses for one sequence in one step."""
    adaptive: bool
    """If not, the first proposer that offers anything guesses all it may."""
    stats: DeviceStats
    clock: Callable[[], float] = time.perf_counter
    _accounts: list[_Account] = field(init=False)
    _steps: Curve = field(init=False, factory=Curve)
    _running: tuple[int, float, int] = field(init=False)
    """The step's rows, when it began, and how many graphs there were."""
    _guessed: tuple[_Plan, list[tuple[Sequence, int, int]]] | None = field(init=False, default=None)
    """For each sequence, its tokens before the guesses and how many those are."""

    def __attrs_post_init__(self) -> None:
        self._accounts = [_Account(*each) for each in self.proposers.items()]
        for counts in (self.stats.draft_tokens, self.stats.accepted_tokens):
            counts.update(dict.fromkeys(self.proposers, 0))

    def extend(self, chunks: list[Chunk], *, may_draft: bool) -> list[Chunk]:
        """The step, with guesses if they pay. `settle` must follow once it has run."""
        if may_draft and (plan := self._plan(chunks)):
            self._guess(plan, len(chunks))
            chunks = [
                Chunk(sequence, start, end + len(sequence.draft_states))
                for sequence, start, end in chunks
            ]
        self._running = (
            sum(end - start for _, start, end in chunks),
            self.clock(),
            self.stats.graph_captures,
        )
        return chunks

    def needs_tokens(self, chunks: list[Chunk]) -> bool:
        """Whether this step's tokens must be known before the next is scheduled."""
        return self._guessed is not None or self._plan(chunks) is not None

    def settle(self) -> None:
        rows, began, captures = self._running
        if captures == self.stats.graph_captures:
            self._steps.note(rows, seconds := max(self.clock() - began, 1e-9))
            for account in self._accounts:
                account.credit += _TRIAL_SHARE * seconds
        if self._guessed:
            (plan, guessed), self._guessed = self._guessed, None
            for sequence, known, count in guessed:
                hits = len(sequence.tokens) - known - 1
                plan.account.acceptance(plan.offers[sequence]).note(
                    hits, missed=hits < count or not count
                )
                self.stats.accepted_tokens[plan.account.name] += hits
                self.stats.draft_tokens[plan.account.name] += count

    def _guess(self, plan: _Plan, sequences: int) -> None:
        account, began, captures = plan.account, self.clock(), self.stats.graph_captures
        counts = {
            each: room
            for each, count in plan.counts.items()
            if (room := self.scheduler.reserve(each, count))
        }
        if not counts:
            return
        account.proposer.propose(counts)
        account.credit = min(account.credit, plan.waste) - plan.waste
        if self.adaptive and captures == self.stats.graph_captures:
            rounds = max(max(len(each.draft_states) for each in counts), 1)
            ratio, load = (
                (self.clock() - began) / rounds / self._round(account, sequences),
                sequences.bit_length(),
            )
            account.corrections[load] = (
                account.corrections.get(load, 1) * min(max(ratio, 0.5), 2) ** 0.4
            )
        self._guessed = plan, [(each, each.computed, len(each.draft_states)) for each in counts]

    def _round(self, account: _Account, sequences: int) -> float:
        """The seconds that one guess for each sequence is expected to take."""
        step, (reading, arithmetic) = (
            float(self._steps(np.array([sequences]))[0]),
            account.proposer.cost,
        )
        expected = max(reading * step, arithmetic * sequences * self._steps.least_per_unit)
        return expected * account.corrections.get(sequences.bit_length(), 1)

    def _plan(self, chunks: list[Chunk]) -> _Plan | None:
        policy = self.scheduler.policy
        most = (
            min(
                self.most + 1,
                policy.max_tokens // len(chunks),
                policy.max_chunk or policy.max_tokens,
            )
            - 1
        )
        decoding = (each.generated and start + 1 == each.committed for each, start, _ in chunks)
        if len(chunks) > MOST_SEQUENCES or not all(decoding):
            return None
        if self.adaptive and not self._steps.knows(len(chunks)):
            return None
        limits = {
            each: affordable_drafts(
                each, len(chunks), min(most, each.max_length - len(each.tokens) - 1)
            )
            for each, _, _ in chunks
        }
        plans = []
        for account in self._accounts:
            offers = {
                each: offer
                for each, limit in limits.items()
                if limit > 0 and (offer := account.proposer.offer(each))
            }
            if offers:
                plan = _Plan(
                    account,
                    offers,
                    {each: min(limits[each], offer.most) for each, offer in offers.items()},
                )
                if not self.adaptive:
                    return plan
                plans.append(self._trimmed(plan, len(chunks)))
        best = max(plans, key=lambda plan: plan.speedup, default=None)
        trials = (plan for plan in plans if plan.account.credit >= plan.waste)
        return best._replace(waste=0) if best and best.speedup > _MARGIN else next(trials, None)

    def _trimmed(self, plan: _Plan, sequences: int) -> _Plan:
        """Only so many of its guesses, the likeliest first, as give the most tokens per second."""
        account = plan.account
        guesses = [
            (account.acceptance(plan.offers[each]).chance ** depth, depth, each)
            for each, count in plan.counts.items()
            for depth in range(1, count + 1)
        ]
        chances, depths, owners = zip(*sorted(guesses, key=lambda guess: -guess[0]), strict=True)
        steps = self._steps(np.arange(sequences, sequences + len(guesses) + 1))
        seconds = steps[1:] + np.maximum.accumulate(depths) * self._round(account, sequences)
        speedups = (1 + np.cumsum(chances) / sequences) * steps[0] / seconds
        best = int(speedups.argmax())
        waste = max(seconds[best] * (1 - speedups[best]), 0.05 * steps[0])
        return _Plan(account, plan.offers, Counter(owners[: best + 1]), speedups[best], waste)
