"""The executor of rank 0, which has the other ranks do whatever its own worker does."""

from attrs import frozen

from xllm.distributed.rank_group import RankGroup
from xllm.distributed.serialization import Message
from xllm.engine.commands import Command, Executor, Results


@frozen
class DistributedExecutor:
    """An executor for all ranks. Each samples the same tokens, so no result comes back."""

    rank_group: RankGroup
    model: int
    """The index of its runner among the worker's runners."""
    own: Executor

    def submit(self, command: Command) -> None:
        with self.rank_group.rendezvous.explaining():
            self.rank_group.commands.send(Message(self.model, command))
            self.own.submit(command)

    def collect(self) -> Results:
        return self.own.collect()
