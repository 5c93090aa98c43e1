"""Keeps the ranks in step when a graph capture fails.

Capturing may run the step, collectives included, and fail anywhere in it. A rank that then simply
ran the step eagerly would add its first layer's sums to the others' later ones.
"""

import math

from attrs import frozen

from xllm.distributed.rendezvous import Rendezvous
from xllm.errors import RankError
from xllm.worker.stream import CheckedStream


@frozen
class CaptureVote:
    """After every capture, each rank waits for its device and then says how it went.

    No collective finishes unless all ranks have called it. So if all get to vote they are in step,
    and if not, one that has failed is left waiting, and gives up.
    """

    rendezvous: Rendezvous
    stream: CheckedStream
    timeout: float

    def __call__(self, failure: str | None) -> str | None:
        """From this rank's failure, if any, to the reason why all must run eagerly, if any."""
        self.stream.fetch()
        own = failure and f"on rank {self.rendezvous.rank}: {failure}"
        try:
            failures = self.rendezvous.gather(own, self.timeout if failure else math.inf)
        except TimeoutError:
            raise RankError(
                f"the ranks are out of step, since a graph capture failed part-way {own}; "
                "--no-enable-graph runs without graphs"
            ) from None
        return next(filter(None, failures), None)
