"""How likely a draft token is to be accepted, judged by its margin, and when to stop drafting."""

import math
from bisect import bisect
from typing import NamedTuple

from xllm.engine.speculation.estimates import Acceptance

_MARGIN_BOUNDS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # between its classes, in logits
_MARGIN_PRIORS = (0.55, 0.65, 0.75, 0.87, 0.96, 0.99, 0.995)
_MARGIN_MEMORY = 0.998  # from one token of a class to the next
_MARGIN_PRIOR_TRIALS = 20


class EarlyStop(NamedTuple):
    """The rule that ends a draft which has too likely gone wrong for another round to pay."""

    chances: list[float]
    """That a draft token is accepted, by the class of its margin."""
    least_chance: float
    """That all of a sequence's draft tokens so far are, on average over the sequences."""

    def applies(self, margins_by_sequence: list[list[float]]) -> bool:
        total = 0.0
        for margins in margins_by_sequence:
            total += math.prod([self.chances[_margin_class(margin)] for margin in margins])
        return total < self.least_chance * len(margins_by_sequence)


class Confidence:
    """The acceptance rate by margin: by how much a draft token won its own sampling.

    The model samples with the same noise, so it picks another token only if its logits differ from
    the draft's by more than that.
    """

    def __init__(self) -> None:
        self.is_known = False
        self._by_class = [
            Acceptance(prior, _MARGIN_PRIOR_TRIALS, _MARGIN_MEMORY) for prior in _MARGIN_PRIORS
        ]

    def note(self, margins: list[float], accepted: int) -> None:
        """Of a draft with these margins, so many tokens were accepted."""
        for index, margin in enumerate(margins[: accepted + 1]):
            is_accepted = index < accepted
            self._by_class[_margin_class(margin)].note(is_accepted, rejected=not is_accepted)
            self.is_known = True

    @property
    def chances(self) -> list[float]:
        return [each.chance for each in self._by_class]


def _margin_class(margin: float) -> int:
    return bisect(_MARGIN_BOUNDS, margin)
