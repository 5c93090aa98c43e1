"""What the engine counts."""

from collections import Counter

from attrs import Factory, define, frozen


@define
class DeviceStats:
    graph_captures: int = 0
    graph_replays: int = 0
    eager_steps: Counter[str] = Factory(Counter)
    """By reason: `disabled`, `unsupported`, `too_many_tokens`, `no_bucket` or `capture_failed`."""
    stream_waits: int = 0
    stream_wait_seconds: float = 0.0
    stream_errors: int = 0


@frozen(kw_only=True)
class EngineStats:
    running: int
    waiting: int
    preemptions: int
    used_pages: int
    total_pages: int
    device: DeviceStats


@frozen
class ModelSize:
    body: int
    """Parameters that every token goes through."""
    head: int
    """Parameters that only sampled tokens go through."""
    bytes_per_parameter: int
