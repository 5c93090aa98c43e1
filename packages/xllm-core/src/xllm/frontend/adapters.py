"""The LoRA adapters that requests can name."""

import gc
import os
import threading
import time
from weakref import WeakValueDictionary

from attrs import define, field

from xllm.checkpoint.adapter import Adapter
from xllm.checkpoint.hub import Location
from xllm.engine.client import EngineClient
from xllm.engine.messages import LoadedAdapter
from xllm.engine.protocol import LoadAdapter
from xllm.errors import ConfigError, RequestError
from xllm.params import LoRARequest


@define
class _Entry:
    adapter: LoadedAdapter
    path: str
    on_demand: bool
    """Whether a request has brought it, so that it may make way for another."""
    last_used: float = field(factory=time.monotonic)


class AdapterRegistry:
    """Gives each adapter a slot of the engine's. Thread-safe.

    A slot is taken for as long as a name or a request refers to its `LoadedAdapter`. So requests
    in flight keep an adapter that is unloaded or replaced.
    """

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._config = engine.info.config
        self._entries: dict[str, _Entry] = {}
        self._by_slot: WeakValueDictionary[int, LoadedAdapter] = WeakValueDictionary()
        self._loading = threading.RLock()

    @property
    def is_enabled(self) -> bool:
        return self._config.enable_lora

    @property
    def paths(self) -> dict[str, str]:
        """By name, of those that were not brought by a request."""
        entries = self._entries.copy().items()
        return {name: entry.path for name, entry in entries if not entry.on_demand}

    def get(self, name: str) -> LoadedAdapter | None:
        entry = self._entries.get(name)
        return entry.adapter if entry else None

    def resolve(self, request: LoRARequest | str) -> LoadedAdapter:
        """The adapter with that name. A request that brings a new path has it loaded now."""
        if isinstance(request, str):
            request = LoRARequest(request)
        name = request.lora_name
        path = os.fspath(request.lora_path)

        with self._loading:
            if path and (name not in self._entries or self._entries[name].path != path):
                self.load(name, path, on_demand=True)
            if name not in self._entries:
                raise RequestError("lora_request", f"names an adapter that is not loaded: {name}")
            self._entries[name].last_used = time.monotonic()
            return self._entries[name].adapter

    def load(self, name: str, path: str, *, on_demand: bool = False) -> None:
        """Load an adapter from a folder or the hub, in the place of any with that name."""
        if not self.is_enabled:
            raise ConfigError("adapters beside the base model need enable_lora")
        digest = Adapter(Location(path)).digest()  # any download is here, and stalls no step

        with self._loading:
            slot = self._free_slot()
            self._engine.ask(LoadAdapter(slot, path))
            adapter = LoadedAdapter(slot, digest)
            self._by_slot[slot] = adapter
            self._entries[name] = _Entry(adapter, path, on_demand)

    def unload(self, name: str) -> None:
        with self._loading:
            if self._entries.pop(name, None) is None:
                raise RequestError("lora_name", f"names an adapter that is not loaded: {name}")

    def _free_slot(self) -> int:
        slots = self._config.lora_slots
        if len(self._by_slot) == slots:
            gc.collect()  # a finished request may linger in a cycle
        spare = [name for name, entry in self._entries.items() if entry.on_demand]
        for name in sorted(spare, key=lambda name: self._entries[name].last_used):
            if len(self._by_slot) == slots:
                del self._entries[name]

        free = set(range(1, slots + 1)) - set(self._by_slot)
        if not free:
            raise ConfigError(
                f"max_loras is {slots}, and so many adapters are loaded or still in use; "
                "unload one, or raise it"
            )
        return min(free)
