"""Making room for LoRA adapters on a device, and loading one into it."""

from collections.abc import Callable
from typing import Any

from attrs import define

from xllm.backend.active import Backend
from xllm.checkpoint.adapter import Adapter
from xllm.checkpoint.hub import Location
from xllm.config import EngineConfig
from xllm.errors import CheckpointError, ConfigError
from xllm.models.checkpoint import Checkpoint
from xllm.models.lora import Adapters

_LEAST_DEFAULT_RANK = 32


def room_for_adapters(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend
) -> Adapters | None:
    """`None` unless LoRA is enabled."""
    if not config.enable_lora:
        return None
    if checkpoint.definition:
        raise ConfigError(
            f"enable_lora needs a native decoder, and {checkpoint.name} is not run by one; "
            "name the adapter as the model instead, which merges it"
        )

    ranks = [Adapter(Location(path)).rank for path in config.lora_paths.values()]
    most_rank = config.max_lora_rank or max([_LEAST_DEFAULT_RANK, *ranks])
    return Adapters(backend, config.lora_slots, most_rank)


@define
class AdapterLoader:
    """Reads adapters into their slots. Every rank makes the same calls."""

    adapters: Adapters
    checkpoint: Checkpoint
    gather: Callable[[Any], list[Any]]
    failure: str | None = None
    """Why the latest one could not be loaded on all ranks."""

    def load(self, slot: int, path: str) -> None:
        failure = digest = None
        try:
            adapter = Adapter(Location(path))
            digest = adapter.digest(sampled=True)
            updates = adapter.low_rank_updates(lambda: self.checkpoint.tensor_files)
            self.adapters.install(slot, adapter.name, updates)
        except CheckpointError as error:
            failure = str(error)

        failures, digests = zip(*self.gather([failure, digest]), strict=True)
        self.failure = next(filter(None, failures), None)
        if not self.failure and len(set(digests)) > 1:
            self.failure = f"the adapter {path} is not the same on all machines"
