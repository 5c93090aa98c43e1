"""Rank 0, which has the others do whatever its own device does."""

import numpy as np
from attrs import frozen

from xllm.distributed import serialization
from xllm.distributed.rank_group import RankGroup
from xllm.engine.step import Executor, Results, Sampling, Step


@frozen
class DistributedExecutor:
    """An executor for all ranks. Each samples the same tokens, so no result comes back from the others."""

    rank_group: RankGroup
    number: int
    own: Executor

    def forward(self, step: Step) -> None:
        with self.rank_group.rendezvous.explaining():
            self._order(serialization.from_step(step))
            self.own.forward(step)

    def sample(self, samplings: list[Sampling], pooled_rows: list[int]) -> None:
        with self.rank_group.rendezvous.explaining():
            self._order(serialization.from_samplings(samplings))
            self.own.sample(samplings, pooled_rows)

    def collect(self) -> Results:
        return self.own.collect()

    def _order(self, order: serialization.Order) -> None:
        serialization.send(self.rank_group.orders, order | {"runner": np.array([self.number])})
