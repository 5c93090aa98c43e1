"""The engines that one `LLM` has over time: sleep ends one, and waking or new weights start one."""

import random
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from attrs import evolve

from xllm import startup
from xllm.config import EngineConfig
from xllm.distributed.placement import starts_all_ranks
from xllm.engine.client import ASLEEP, CLOSED, EngineClient
from xllm.errors import CheckpointError, ConfigError, GenerationError
from xllm.frontend.input_processor import InputProcessor


class Running(NamedTuple):
    """An engine, with what makes requests for it."""

    engine: EngineClient
    input_processor: InputProcessor
    close: Callable[[], None]


class Lifecycle:
    """Starts and stops engines, and keeps what outlives them. Thread-safe."""

    def __init__(self, plan: startup.Plan) -> None:
        self._architecture = _architecture(plan)
        self._can_restart = starts_all_ranks(plan.config)
        self._lora_paths = plan.config.lora_paths
        self._seeds = random.Random(plan.config.random_seed)  # or each engine would repeat them
        self._running: Running | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def running(self) -> Running:
        running = self._running
        if running is None:
            raise GenerationError(CLOSED if self._is_closed else ASLEEP)
        return running

    @property
    def engine(self) -> EngineClient | None:
        running = self._running
        return running.engine if running else None

    @property
    def is_sleeping(self) -> bool:
        return self._running is None

    @property
    def lora_paths(self) -> dict[str, str]:
        running = self._running
        return running.input_processor.adapters.paths if running else self._lora_paths

    def start(self, plan: startup.Plan) -> None:
        if self._is_closed:
            raise GenerationError(CLOSED)
        engine = startup.connect(plan)
        close = weakref.finalize(self, engine.close)
        try:
            processor = InputProcessor(plan.checkpoint, plan.tokenizer, engine)
            processor.admission = evolve(processor.admission, seeds=self._seeds)
            for name, path in self._lora_paths.items():
                processor.adapters.load(name, path)
        except BaseException:
            close()
            raise
        self._running = Running(engine, processor, close)

    def wake_up(self, config: EngineConfig) -> None:
        with self._lock:
            if self.is_sleeping:
                self.start(startup.prepare(config))

    def stop(self) -> None:
        """Once the requests in flight have finished."""
        if not self._can_restart:
            raise ConfigError(
                "a model cannot be reloaded where torchrun or other machines start its ranks"
            )
        with self._lock:
            if running := self._running:
                running.engine.drain(ASLEEP)
                self._lora_paths = self.lora_paths
                self._running = None
                running.close()

    def replace(self, old: EngineConfig, new: EngineConfig) -> None:
        """If the new checkpoint cannot be loaded, things are left as they were."""
        plan = startup.prepare(new)
        if (found := _architecture(plan)) != self._architecture:
            raise CheckpointError(f"{new.model} is {found}, but the model is {self._architecture}")

        with self._lock:
            was_awake = not self.is_sleeping
            self.stop()
            try:
                return self.start(plan)
            except Exception as error:
                failure = error.with_traceback(None)  # its frames hold weights
            if was_awake:
                self.wake_up(old)
            raise failure

    def load_lora(self, name: str, path: str) -> None:
        with self._lock:
            self.running.input_processor.adapters.load(name, path)

    def unload_lora(self, name: str) -> None:
        """Also during sleep, since an adapter whose files are gone would prevent waking."""
        with self._lock:
            if self._running or self._lora_paths.pop(name, None) is None:
                self.running.input_processor.adapters.unload(name)

    def close(self) -> None:
        self._is_closed = True
        if running := self._running:
            running.close()


def _architecture(plan: startup.Plan) -> str:
    checkpoint = plan.checkpoint
    tokens = checkpoint.text_config.vocab_size
    return f"a {checkpoint.settings.get('model_type')} ({checkpoint.kind}) with {tokens} tokens"
