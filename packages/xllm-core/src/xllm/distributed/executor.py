"""The executor of rank 0, which has the other ranks do whatever its own worker does."""

from attrs import frozen

from xllm.distributed.rank_group import RankGroup
from xllm.distributed.serialization import Forward, Sample
from xllm.engine.step import Executor, Results, Sampling, Step


@frozen
class DistributedExecutor:
    """An executor for all ranks. Each samples the same tokens, so no result comes back."""

    rank_group: RankGroup
    runner: int
    """The index of `own` among the worker's runners."""
    own: Executor

    def forward(self, step: Step) -> None:
        with self.rank_group.rendezvous.explaining():
            self.rank_group.commands.send(Forward(self.runner, step))
            self.own.forward(step)

    def sample(self, samplings: list[Sampling], pooled_rows: list[int]) -> None:
        with self.rank_group.rendezvous.explaining():
            self.rank_group.commands.send(Sample(self.runner, samplings))
            self.own.sample(samplings, pooled_rows)

    def collect(self) -> Results:
        return self.own.collect()
