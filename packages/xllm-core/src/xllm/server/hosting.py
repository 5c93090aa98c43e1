"""The models of one server: which are loaded, and who uses them. Used on the event loop only."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from attrs import define, evolve, field

from xllm.console import log
from xllm.engine.protocol import WarmUpGrammars
from xllm.errors import ConfigError, TooLittleMemoryError, XllmError, describe
from xllm.llm import LLM
from xllm.server.errors import ApiError
from xllm.server.protocols.base import Served, unknown_model
from xllm.server.settings import ServerConfig
from xllm.worker import heap

Interrupt = Callable[[ApiError], None]
"""Makes a request in flight fail."""


@define(eq=False)
class HostedModel:
    """A model under its name, loaded or not."""

    llm: LLM
    name: str
    strict: bool = False
    """Whether a request for another name is refused, even if this is the only model."""
    lazy: bool = False
    aliases: tuple[str, ...] = ()

    requests: set[Interrupt] = field(factory=set)
    """Those in flight."""
    waiting: int = 0
    """Requests that are held back."""
    last_used: float = 0.0

    is_changing: bool = False
    """Whether it is being drained, unloaded or loaded."""
    is_paused: bool = False
    is_frozen: bool = False
    """Whether the requests in flight are paused too."""
    stays_asleep: bool = False
    """Whether an admin has put it to sleep, so that no request wakes it."""

    @classmethod
    def of(cls, llm: LLM, config: ServerConfig) -> "HostedModel":
        name = config.model_id
        return cls(llm, name or llm.name, bool(name), config.lazy_load, config.model_alias)

    @property
    def generates(self) -> bool:
        return self.llm.kind not in ("embedding", "classifier")

    @property
    def is_loaded(self) -> bool:
        return not self.llm.is_sleeping

    @property
    def takes_requests(self) -> bool:
        return self.is_loaded and not (self.is_changing or self.is_paused)

    @property
    def names(self) -> list[str]:
        """Its own, and then those of its adapters."""
        return [self.name, *self.aliases, *sorted(self.llm.lora_paths)]

    def served(self, asked_for: str | None, tenant: str) -> Served:
        name = asked_for if asked_for and asked_for in self.aliases else self.name
        return Served(self.llm.input_processor, name, tenant)

    def load(self, weights: str | None = None) -> None:
        """Slow. `weights` is a checkpoint to take the place of the present one."""
        if weights:
            self.llm.update_weights(weights)
        else:
            self.llm.wake_up()
        if self.llm.kind in ("llm", "vlm"):
            self.llm.engine.ask(WarmUpGrammars())

    def unload(self) -> None:
        self.llm.sleep()
        heap.trim()
        log.info("model unloaded", model=self.name)


class HostedModels:
    """Finds a request's model, loads it if need be, and unloads others to make room."""

    def __init__(self, models: Sequence[HostedModel], max_loaded: int | None = None) -> None:
        self.all = list(models)
        self._max_loaded = max_loaded or math.inf
        self._one_at_a_time = asyncio.Lock()  # a model is sized by the memory that others leave
        self._changed = asyncio.Event()
        self._loading: dict[HostedModel, asyncio.Task[None]] = {}

        names = self.names
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ConfigError(
                f"two models or adapters have the name {min(repeated)}; "
                "give each its own with model_id in a config file"
            )

    @property
    def names(self) -> list[str]:
        return [name for model in self.all for name in model.names]

    def find(self, name: str | None) -> HostedModel:
        """The model with this name, or with an adapter of this name. Without one, the first."""
        first = self.all[0]
        for model in self.all:
            if not name or name in model.names:
                return model
        if len(self.all) > 1 or first.strict or first.llm.settings.enable_lora:
            raise unknown_model(self.names)
        return first

    def failure(self, step_timeout: float) -> str | None:
        failures = (model.llm.failure(step_timeout) for model in self.all if not model.is_changing)
        return next(filter(None, failures), None)

    def load_at_start(self) -> None:
        """Load those that are not lazy, as far as they fit. Those that generate come last."""
        self._divide_memory()
        eager = [model for model in self.all if not model.lazy]
        for model in sorted(eager, key=lambda model: model.generates):
            try:
                self._check_count(model)
                model.load()
            except TooLittleMemoryError as error:
                if not self._loaded_beside(model):
                    raise
                log.warning("will load on first use", model=model.name, reason=describe(error))

    async def enter(self, model: HostedModel, request: Interrupt) -> None:
        """Wait until the model takes requests, and count this one as in flight."""
        model.waiting += 1
        try:
            while not model.takes_requests:
                if model.stays_asleep:
                    raise ApiError(503, "the model is asleep; an admin can wake it with /wake_up")
                if model.is_paused or (model.is_changing and model not in self._loading):
                    await self._next_change()
                else:
                    await asyncio.shield(self._load_on_demand(model))  # for others too
            model.requests.add(request)
        finally:
            model.waiting -= 1
            self.notify()

    def leave(self, model: HostedModel, request: Interrupt) -> None:
        model.requests.discard(request)
        model.last_used = time.monotonic()
        self.notify()

    def notify(self) -> None:
        """Has all who wait for some model's state look at it again."""
        self._changed.set()

    async def drain(self, model: HostedModel) -> None:
        """Wait until no request is in flight."""
        while model.requests:
            if model.is_frozen:
                raise ApiError(409, "paused requests are in flight; resume or abort them first")
            await self._next_change()

    async def load(self, model: HostedModel, weights: str | None = None) -> None:
        """Load a model, with these weights if any are given, once its requests have finished."""
        async with self._one_at_a_time:
            if model.is_loaded and not weights:
                return
            async with self._changing(model):
                await self._load_with_room(model, weights)

    async def unload(self, model: HostedModel) -> None:
        async with self._one_at_a_time, self._changing(model):
            await asyncio.to_thread(model.unload)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    @asynccontextmanager
    async def _changing(self, model: HostedModel) -> AsyncIterator[None]:
        model.is_changing = True
        try:
            await self.drain(model)
            yield
        finally:
            model.is_changing = False
            self.notify()

    def _load_on_demand(self, model: HostedModel) -> asyncio.Task[None]:
        async def load() -> None:
            try:
                await self.load(model)
            except (XllmError, OSError) as error:
                log.error("cannot load a model", model=model.name, reason=describe(error))
                raise ApiError(503, "the model cannot be loaded; the log says why") from None
            finally:
                del self._loading[model]

        if model not in self._loading:
            self._loading[model] = asyncio.create_task(load())
        return self._loading[model]

    async def _load_with_room(self, model: HostedModel, weights: str | None) -> None:
        while True:
            try:
                self._check_count(model)
                return await asyncio.to_thread(model.load, weights)
            except TooLittleMemoryError:
                victim = await self._least_recently_used(beside=model)
                if victim is None:
                    raise
            async with self._changing(victim):
                await asyncio.to_thread(victim.unload)

    async def _least_recently_used(self, beside: HostedModel) -> HostedModel | None:
        """An idle one if there is any. One that was just loaded first takes its requests."""
        while others := [model for model in self._loaded_beside(beside) if not model.is_paused]:
            if served := [model for model in others if not model.waiting]:
                return min(served, key=lambda model: (bool(model.requests), model.last_used))
            await self._next_change()
        return None

    def _divide_memory(self) -> None:
        """Models that generate get equal parts for their KV caches. Others need little or none."""
        generating = [model for model in self.all if model.generates]
        for model in self.all:
            peers = generating if model.generates else self.all
            settings = model.llm.settings
            share = settings.cache_share or 1 / min(len(peers), self._max_loaded)
            model.llm.settings = evolve(settings, cache_share=share)

    def _loaded_beside(self, model: HostedModel) -> list[HostedModel]:
        return [other for other in self.all if other.is_loaded and other is not model]

    def _check_count(self, model: HostedModel) -> None:
        if len(self._loaded_beside(model)) >= self._max_loaded:
            raise TooLittleMemoryError(f"max_loaded_models is {self._max_loaded}")
