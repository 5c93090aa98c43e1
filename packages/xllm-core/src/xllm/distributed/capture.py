"""Keeps the ranks in step when a graph capture fails.

Capturing runs the step, collectives included, and may fail anywhere in it. A rank that then simply
ran the step eagerly would add its first layer's sums to the others' later ones.
"""

from torch import Tensor

from xllm.backend import Collectives, Embedding
from xllm.distributed.rendezvous import Rendezvous
from xllm.errors import RankError


class CaptureVote:
    """After every capture, the ranks compare how it went and how many collectives they called."""

    def __init__(self, rendezvous: Rendezvous, timeout: float) -> None:
        self.calls = 0
        self._rendezvous = rendezvous
        self._timeout = timeout

    def counted(self, collectives: Collectives) -> Collectives:
        return _Counted(collectives, self)

    def __call__(self, failure: str | None) -> str | None:
        """From this rank's failure, if any, to the reason why all must run eagerly, if any.

        Raises `RankError` if the ranks are out of step.
        """
        if failure is None:
            votes = self._rendezvous.gather([None, self.calls])
        else:
            try:
                votes = self._rendezvous.gather([failure, self.calls], self._timeout)
            except TimeoutError:  # the others are stuck in a collective that this rank has left
                raise _out_of_step(f"on rank {self._rendezvous.rank}: {failure}") from None

        failures = [f"on rank {rank}: {reason}" for rank, (reason, _) in enumerate(votes) if reason]
        if not failures:
            return None
        if any(calls != self.calls for _, calls in votes):
            raise _out_of_step(failures[0])
        return failures[0]


def _out_of_step(failure: str) -> RankError:
    return RankError(
        f"the ranks are out of step, since a graph capture failed part-way {failure}; "
        "--no-enable-graph runs without graphs"
    )


class _Counted:
    """Collectives that count the calls which a graph can hold."""

    def __init__(self, collectives: Collectives, vote: CaptureVote) -> None:
        self._collectives = collectives
        self._vote = vote

    def sum(self, x: Tensor, /) -> Tensor:
        total = self._collectives.sum(x)
        self._vote.calls += 1
        return total

    def look_up(self, table: Embedding, tokens: Tensor, own: range, /) -> Tensor:
        rows = self._collectives.look_up(table, tokens, own)
        self._vote.calls += 1
        return rows

    def gather(self, x: Tensor, widths: list[int], /) -> Tensor:
        return self._collectives.gather(x, widths)
