"""Rank 0, which has the others do whatever its own device does."""

from contextlib import suppress

import numpy as np
from attrs import frozen

from xllm.backend.discovery import Plugin
from xllm.config import EngineConfig
from xllm.engine.admission import Admission
from xllm.engine.device import Device, load_device, start_backend
from xllm.engine.load import load_engine
from xllm.engine.loop import EngineLoop
from xllm.engine.step import Executor, Results, Sampling, Step
from xllm.errors import ConfigError
from xllm.models.checkpoint import Checkpoint
from xllm.parallel import wire
from xllm.parallel.place import place_of
from xllm.parallel.team import Team


@frozen
class Leader:
    """An executor for all ranks. Each samples the same tokens, so no result comes back from the others."""

    team: Team
    number: int
    own: Executor

    def forward(self, step: Step) -> None:
        with self.team.meeting.explaining():
            self._order(wire.from_step(step))
            self.own.forward(step)

    def sample(self, samplings: list[Sampling], pooled_rows: list[int]) -> None:
        with self.team.meeting.explaining():
            self._order(wire.from_samplings(samplings))
            self.own.sample(samplings, pooled_rows)

    def collect(self) -> Results:
        return self.own.collect()

    def _order(self, order: wire.Order) -> None:
        wire.send(self.team.orders, order | {"runner": np.array([self.number])})


def start(
    config: EngineConfig, checkpoint: Checkpoint, plugin: Plugin, index: int, eos: frozenset[int]
) -> tuple[Device, EngineLoop, Admission]:
    """A running engine, on however many ranks the settings ask for."""
    if plugin.detection.capabilities.mesh and (config.nnodes > 1 or config.ep_size > 1):
        raise ConfigError(f"backend {plugin.name} shards within one process, so it takes neither nnodes nor ep_size")
    if config.tp_size == 1 or plugin.detection.capabilities.mesh:
        device = load_device(config, checkpoint, start_backend(config, checkpoint, plugin, index))
        engine, admission = load_engine(device, device.runners, checkpoint, eos)
        return device, EngineLoop(engine), admission
    team = Team(config, plugin, index, place_of(config))
    with team.loading(checkpoint) as device:
        leaders = [Leader(team, number, runner) for number, runner in enumerate(device.runners)]
        engine, admission = load_engine(device, leaders, checkpoint, eos)
        _tie(loop := EngineLoop(engine), team)
    return device, loop, admission


def _tie(loop: EngineLoop, team: Team) -> None:
    """When either ends, so does the other."""

    def end(failure: str | None) -> None:
        if failure:
            team.meeting.report(failure)
        else:
            with suppress(RuntimeError):
                wire.send(team.orders, {})
        team.close(cleanly=not failure)

    loop.on_end, team.meeting.on_failure = end, lambda failure: loop.fail(f"the engine has failed: {failure}")
    if team.meeting.failure:
        team.meeting.on_failure(team.meeting.failure)
