"""Decides in each step who drafts and how much, by what gives the most tokens per second."""

import math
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

DEFAULT_DRAFT_TOKENS = 7
_MOST_SEQUENCES = 64  # with more in a step, no device has arithmetic to spare
_LEAST_SPEEDUP = 1.03
_TRIAL_SHARE = 0.005  # of all time: what a proposer that seems not to pay may waste on trials
_LEAST_TRIAL_WASTE = 0.05  # of a step
_EARLY_STOP_REACH = 1.6  # a draft that stops when in doubt may otherwise be so much longer
_MOST_LEAST_CHANCE = 0.85
_CORRECTION_PULL = 0.4  # of one measurement on a proposer's cost, as an exponent


class _Account:
    """What has been measured of one proposer."""

    def __init__(self, name: str, proposer: Proposer) -> None:
        self.name = name
        self.proposer = proposer
        self.acceptance = cache(Acceptance)
        """By an offer's `chance`."""
        self.corrections: dict[int, float] = {}
        """Factors on the proposer's cost, by the bit length of the number of sequences."""
        self.credit = 0.0
        """Seconds that it may waste on a trial."""

    @property
    def is_measured(self) -> bool:
        return bool(self.corrections)


class _Plan(NamedTuple):
    """The offers of one proposer that a step would take."""

    account: _Account
    offers: dict[Sequence, Offer]
    speedup: float = 1.0
    waste: float = 0.0
    """The seconds that it is expected to lose, as a trial."""


class _Proposal(NamedTuple):
    """One sequence's draft tokens in the running step."""

    sequence: Sequence
    account: _Account
    acceptance: Acceptance
    start: int
    drafted: int


class _Stopwatch(NamedTuple):
    started: float
    graph_captures: int


@define(kw_only=True)
class Speculator:
    """Adds draft tokens to steps, and measures what they cost and gain."""

    scheduler: Scheduler
    proposers: dict[str, Proposer]
    most: int
    """Draft tokens for one sequence in one step."""
    adaptive: bool
    """If not, the first proposer that offers anything drafts all it may."""
    stats: DeviceStats
    clock: Callable[[], float] = time.perf_counter
    needs_tokens: bool = field(init=False, default=False)
    """Whether drafting pays, so that this step's tokens must be known before the next begins."""

    _accounts: list[_Account] = field(init=False)
    _step_seconds: Curve = field(init=False, factory=Curve)
    """By the number of rows."""
    _rows: int = field(init=False)
    _stopwatch: _Stopwatch = field(init=False)
    _proposals: list[_Proposal] = field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        self._accounts = [_Account(name, proposer) for name, proposer in self.proposers.items()]
        for name in self.proposers:
            self.stats.draft_tokens[name] += 0
            self.stats.accepted_tokens[name] += 0

    def extend(self, chunks: list[Chunk], *, may_draft: bool) -> list[Chunk]:
        """The step, with draft tokens if they pay. `settle` must follow once it has run."""
        plan = self._plan(chunks)
        self.needs_tokens = plan is not None
        if plan and may_draft:
            self._draft(plan, len(chunks))
            chunks = [Chunk(each, start, end + len(each.drafts)) for each, start, end in chunks]

        self._rows = sum([end - start for _, start, end in chunks])
        self._stopwatch = self._start_stopwatch()
        return chunks

    def settle(self) -> None:
        """Note how long the step took, and how many of its draft tokens were accepted."""
        seconds = self._read(self._stopwatch)
        if seconds is not None:
            self._step_seconds.note(self._rows, seconds)
            for account in self._accounts:
                account.credit += _TRIAL_SHARE * seconds

        for sequence, account, acceptance, start, drafted in self._proposals:
            accepted = len(sequence.tokens) - start - 1
            acceptance.note(accepted, rejected=accepted < drafted or not drafted)
            account.proposer.settle(sequence, accepted)
            self.stats.accepted_tokens[account.name] += accepted
            self.stats.draft_tokens[account.name] += drafted
        self._proposals.clear()

    def _start_stopwatch(self) -> _Stopwatch:
        return _Stopwatch(self.clock(), self.stats.graph_captures)

    def _read(self, stopwatch: _Stopwatch) -> float | None:
        """The seconds that have passed, unless a graph was captured in them."""
        if stopwatch.graph_captures != self.stats.graph_captures:
            return None
        return max(self.clock() - stopwatch.started, 1e-9)

    def _draft(self, plan: _Plan, sequences: int) -> None:
        account = plan.account
        stopwatch = self._start_stopwatch()
        offers = {}
        for sequence, offer in plan.offers.items():
            if room := self.scheduler.reserve(sequence, offer.tokens):
                offers[sequence] = offer._replace(tokens=room)
        if not offers:
            return

        account.proposer.propose(offers)
        account.credit = min(account.credit, plan.waste) - plan.waste
        for sequence, offer in offers.items():
            acceptance = account.acceptance(offer.chance)
            self._proposals.append(
                _Proposal(sequence, account, acceptance, sequence.computed, len(sequence.drafts))
            )

        seconds = self._read(stopwatch)
        if self.adaptive and seconds is not None:
            longest = max(proposal.drafted for proposal in self._proposals)
            self._correct_cost(account, sequences, seconds / max(longest, 1))

    def _correct_cost(self, account: _Account, sequences: int, round_seconds: float) -> None:
        ratio = round_seconds / self._round_seconds(account, sequences)
        pull = min(max(ratio, 0.5), 2) ** _CORRECTION_PULL
        load = sequences.bit_length()
        account.corrections[load] = account.corrections.get(load, 1) * pull

    def _round_seconds(self, account: _Account, sequences: int) -> float:
        """What one draft token for each sequence is expected to take."""
        cost = account.proposer.cost
        reading = cost.reading * float(self._step_seconds(np.array([sequences]))[0])
        arithmetic = cost.arithmetic * sequences * self._step_seconds.least_per_unit
        return max(reading, arithmetic) * account.corrections.get(sequences.bit_length(), 1)

    def _plan(self, chunks: list[Chunk]) -> _Plan | None:
        """The plan that pays best, or else a trial that its proposer has the credit for.

        A proposer's first trial comes before both, since until then its cost is only a guess.
        """
        if len(chunks) > _MOST_SEQUENCES or not all(map(_is_decoding, chunks)):
            return None
        if self.adaptive and not self._step_seconds.knows(len(chunks)):
            return None

        limits = self._limits(chunks)
        plans = []
        for account in self._accounts:
            offers = _gather_offers(account.proposer, limits)
            if not offers:
                continue
            if not self.adaptive:
                return _Plan(account, offers)
            plan = self._best_part(account, offers, len(chunks))
            if not account.is_measured:
                return plan._replace(waste=0)
            plans.append(plan)

        best = max(plans, key=lambda plan: plan.speedup, default=None)
        if best and best.speedup > _LEAST_SPEEDUP:
            return best._replace(waste=0)
        return next((plan for plan in plans if plan.account.credit >= plan.waste), None)

    def _limits(self, chunks: list[Chunk]) -> dict[Sequence, int]:
        """The most draft tokens for each sequence."""
        policy = self.scheduler.policy
        rows_each = min(policy.max_tokens // len(chunks), policy.max_chunk or policy.max_tokens)
        most = min(self.most, rows_each - 1)

        limits = {}
        for sequence, _, _ in chunks:
            left = sequence.max_length - len(sequence.tokens) - 1
            limits[sequence] = affordable_drafts(sequence, len(chunks), min(most, left))
        return limits

    def _best_part(self, account: _Account, offers: dict[Sequence, Offer], sequences: int) -> _Plan:
        """So many of the offered tokens, the likeliest first, as give the most per second."""
        candidates = []
        for sequence, offer in offers.items():
            chance = account.acceptance(offer.chance).chance
            candidates += [(chance**depth, depth, sequence) for depth in range(1, offer.tokens + 1)]
        candidates.sort(key=lambda candidate: -candidate[0])
        chances, depths, owners = zip(*candidates, strict=True)

        # Entry `i` of these is for taking the first `i + 1` candidates.
        step_seconds = self._step_seconds(np.arange(sequences, sequences + len(candidates) + 1))
        plain_seconds = step_seconds[0]
        rounds = np.maximum.accumulate(depths)
        seconds = step_seconds[1:] + rounds * self._round_seconds(account, sequences)
        tokens_each = 1 + np.cumsum(chances) / sequences
        speedups = tokens_each * plain_seconds / seconds

        best = int(speedups.argmax())
        counts = Counter(owners[: best + 1])

        # Another round pays if the tokens that it is expected to give would otherwise take longer.
        round_cost = (seconds[best] - plain_seconds) / rounds[best]
        token_cost = seconds[best] / tokens_each[best] * sequences / len(counts)
        least_chance = float(round_cost / (chances[0] * token_cost))

        taken = {}
        for sequence, count in counts.items():
            offer = offers[sequence]
            if offer.stops_early and speedups[best] > _LEAST_SPEEDUP:
                count = min(math.ceil(count * _EARLY_STOP_REACH), offer.tokens)
                offer = offer._replace(least_chance=min(least_chance, _MOST_LEAST_CHANCE))
            taken[sequence] = offer._replace(tokens=count)
        waste = max(seconds[best] * (1 - speedups[best]), _LEAST_TRIAL_WASTE * plain_seconds)
        return _Plan(account, taken, speedups[best], waste)


def _is_decoding(chunk: Chunk) -> bool:
    sequence = chunk.sequence
    return sequence.generated > 0 and chunk.start + 1 == len(sequence.tokens)


def _gather_offers(proposer: Proposer, limits: dict[Sequence, int]) -> dict[Sequence, Offer]:
    offers = {}
    for sequence, limit in limits.items():
        offer = proposer.offer(sequence) if limit > 0 else None
        if offer:
            offers[sequence] = offer._replace(tokens=min(offer.tokens, limit))
    return offers
