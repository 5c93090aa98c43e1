"""One rank's life: start its local ranks, meet the others, load its part, and shut down."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from attrs import asdict, evolve
from importlib_metadata import version
from torch import distributed

from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin
from xllm.config import EngineConfig
from xllm.distributed.capture import CaptureVote
from xllm.distributed.channel import CommandChannel
from xllm.distributed.launcher import Launcher
from xllm.distributed.pinning import allowed_cpus, pinned
from xllm.distributed.placement import Placement
from xllm.distributed.process_groups import gloo_group, vendor_group
from xllm.distributed.rendezvous import Rendezvous
from xllm.engine.stats import DeviceStats
from xllm.errors import BackendError, describe
from xllm.models.checkpoint import Checkpoint
from xllm.models.sharding import Shard
from xllm.worker.loader import Ranks
from xllm.worker.stream import CheckedStream
from xllm.worker.worker import Worker, load_worker, starting_backend

_SETTINGS_THAT_MAY_DIFFER = {
    "model",
    "draft_model",
    "device",
    "node_rank",
    "master_node_addr",
    "engine_mode",
}
_EXIT_SECONDS = 5


class RankGroup:
    """This process's membership in the ranks that run one model."""

    commands: CommandChannel
    """From `loading` on."""

    def __init__(
        self, config: EngineConfig, plugin: Plugin, index: int, placement: Placement
    ) -> None:
        self._config = config
        self._plugin = plugin
        self._placement = placement
        self._on_host = plugin.detection.capabilities.on_host
        self._index = index if self._on_host else index + placement.local_rank
        self._worker: Worker | None = None
        self._has_global_group = False
        self._check_devices()

        self.rendezvous = Rendezvous(placement, config.tp_size, config.rank_timeout)
        self._launcher = Launcher(
            evolve(config, device=f"{plugin.name}:{index}"),
            evolve(placement, port=self.rendezvous.port),
        )
        self.rendezvous.heartbeat.suspect = self._launcher.failure

    @contextmanager
    def loading(self, checkpoint: Checkpoint) -> Iterator[Worker]:
        """Threads that start within this stay on the rank's cores. A failure ends every rank."""
        rendezvous = self.rendezvous
        try:
            with rendezvous.explaining():
                rendezvous.join(self._facts(checkpoint))
                here = [socket.gethostname(), allowed_cpus()]
                everywhere = rendezvous.gather(here)
                on_this_machine = sum(host == here[0] for host, _ in everywhere)
                on_these_cpus = [rank for rank, where in enumerate(everywhere) if where == here]
                sharing = len(on_these_cpus) if self._on_host else 1
                with (
                    pinned(on_these_cpus.index(rendezvous.rank), sharing),
                    starting_backend(
                        self._config, checkpoint, self._plugin, self._index
                    ) as backend,
                ):
                    self._worker = self._load(checkpoint, backend, on_this_machine)
                    yield self._worker
        except BaseException as error:
            rendezvous.report(describe(error))
            if self._placement.hosts_store and not self._placement.all_local:
                time.sleep(0.5)  # for other machines to read why
            self._leave(grace_seconds=0)
            raise

    def close(self) -> None:
        """Shut down in good order, once the command to stop has been sent or received."""
        self.rendezvous.heartbeat.suspect = lambda: None
        try:
            # NCCL does not finish destroying a communicator while a graph holds calls to it.
            if self._worker:
                self._worker.free_graphs()
            if self._has_global_group:
                distributed.destroy_process_group()
        finally:
            self._leave(_EXIT_SECONDS)

    def abort(self, failure: str) -> None:
        """Tell the others why, and leave without touching the device, which may be hung."""
        self.rendezvous.report(failure)
        self._leave(grace_seconds=0)

    def _leave(self, grace_seconds: float) -> None:
        self._worker = None
        self.rendezvous.heartbeat.suspect = lambda: None
        self._launcher.stop(grace_seconds)
        self.rendezvous.close()

    def _check_devices(self) -> None:
        present = len(self._plugin.detection.devices)
        needed = self._index + self._placement.children + 1
        if not self._on_host and needed > present:
            raise BackendError(
                f"tp_size {self._config.tp_size} needs {needed} {self._plugin.name} devices here, "
                f"but there are {present}"
            )

    def _load(self, checkpoint: Checkpoint, backend: Backend, on_this_machine: int) -> Worker:
        config = self._config
        rendezvous = self.rendezvous
        group = gloo_group(rendezvous, self._placement)
        self.commands = CommandChannel(group)
        if backend.capabilities.collective != "gloo":
            with backend.stream.scope():
                group = vendor_group(rendezvous, self._placement, backend.capabilities.collective)
            self._has_global_group = True

        collectives = backend.collectives(group)
        shard = Shard(rendezvous.rank, config.tp_size, config.ep_size)
        ranks = Ranks(
            shard,
            collectives,
            on_this_machine,
            rendezvous.gather,
            rendezvous.agree,
            rendezvous.settle,
        )
        stream = CheckedStream(backend.stream, DeviceStats())
        vote = CaptureVote(rendezvous, stream, config.rank_timeout)
        return load_worker(config, checkpoint, backend, ranks, vote)

    def _facts(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """What must be the same on all ranks."""
        facts = {
            name: value
            for name, value in asdict(self._config).items()
            if name not in _SETTINGS_THAT_MAY_DIFFER
        }
        for name, value in checkpoint.settings.items():
            if not name.startswith("_"):
                facts[f"the model's {name}"] = value
        for name in ("xllm-core", "torch"):
            facts[f"the version of {name}"] = version(name)
        facts["the backend"] = self._plugin.name
        facts["the extensions"] = [extension.name for extension in self._plugin.extensions]
        facts["draft_model"] = bool(self._config.draft_model)
        return facts
