"""The time that a step may spend on grammars, whose masks are computed on the engine's thread."""

from xllm.engine.queues import round_robin
from xllm.engine.sequence import Sequence

MASK_SECONDS = 0.1
"""In one step. The last sequence that it takes may go beyond this."""

_UNMEASURED_SEQUENCES = 2  # of one job may run before any of its masks has been timed


class MaskBudget:
    """One step's allowance. Sequences without a grammar never draw on it."""

    def __init__(self) -> None:
        self._seconds = MASK_SECONDS

    def take(self, sequences: list[Sequence]) -> list[Sequence]:
        """Charge for as many as there is time for. Returns the rest, which sit this step out."""
        constrained = [sequence for sequence in sequences if sequence.request.constraint]
        return [sequence for sequence in round_robin(constrained) if not self._charge(sequence)]

    def admits(self, sequence: Sequence) -> bool:
        """Charge for a new sequence, if there is time. A job's first is always let in."""
        job = sequence.job
        if not sequence.request.constraint:
            return True
        if job.mask_seconds is None:
            return len(job.running) < _UNMEASURED_SEQUENCES
        return self._charge(sequence) or not job.running

    def _charge(self, sequence: Sequence) -> bool:
        if self._seconds <= 0:
            return False
        self._seconds -= sequence.sampling.mask_seconds or sequence.job.mask_seconds or 0.0
        return True


def affordable_drafts(sequence: Sequence, sequences: int, most: int) -> int:
    """How many draft tokens a sequence's share of the time pays for.

    Each takes a mask, and so does the token that the model samples after them.
    """
    seconds = sequence.sampling.mask_seconds
    if not seconds:
        return most
    masks = int(MASK_SECONDS / sequences / seconds)
    return min(most, max(masks - 1, 0))
