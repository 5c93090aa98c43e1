"""What the engine counts."""

from collections import Counter
from collections.abc import Mapping

from attrs import Factory, define, frozen

from xllm.backend import MemoryInfo

EAGER_REASONS = (
    "disabled",
    "unsupported",
    "images",
    "too_many_tokens",
    "no_bucket",
    "over_budget",
    "capture_failed",
)


@define
class DeviceStats:
    """The counters of a worker and of speculation."""

    graph_captures: int = 0
    graph_replays: int = 0
    eager_steps: Counter[str] = Factory(lambda: Counter(dict.fromkeys(EAGER_REASONS, 0)))
    """By reason."""
    stream_waits: int = 0
    stream_wait_seconds: float = 0.0
    stream_errors: int = 0
    building_draft: bool = False
    """Whether the quantized copy is still being built."""
    draft_tokens: Counter[str] = Factory(Counter)
    """By proposer."""
    accepted_tokens: Counter[str] = Factory(Counter)

    def forget_steps(self) -> None:
        """So that those of start-up do not count as serving."""
        self.graph_replays = 0
        self.eager_steps = Counter(dict.fromkeys(EAGER_REASONS, 0))
        self.stream_waits = 0
        self.stream_wait_seconds = 0.0


@frozen(kw_only=True)
class EngineStats:
    """A snapshot of the engine. `running` and `waiting` count sequences."""

    running: int
    waiting: int
    preempted: int
    """Of those that wait, the ones that were running before."""
    preemptions: int
    used_pages: int
    total_pages: int
    memory: MemoryInfo
    """The device's."""
    device: DeviceStats
    backend: Mapping[str, int | float]
    """The backend's own counters."""


@frozen
class ModelSize:
    """How much a step of the model has to read."""

    body: int
    """Parameters that every token goes through."""
    head: int
    """Parameters that only sampled tokens go through."""
    bytes_per_parameter: float
    """The mean over both. Experts that a token passes by do not count."""
