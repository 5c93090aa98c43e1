"""The operations on a device that every command is made of."""

from typing import Protocol

from xllm.engine.commands import Results, Sampling, Step


class Runner(Protocol):
    """One model on one device. Only `collect` waits for it."""

    def forward(self, step: Step, /) -> None: ...

    def sample(self, samplings: list[Sampling], pooled_rows: list[int], /) -> None:
        """From the latest forward pass."""

    def collect(self) -> Results:
        """All that has been sampled since the last call, in order, after a single wait."""
