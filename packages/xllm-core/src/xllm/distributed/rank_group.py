"""One rank's life: start its workers, meet the others, load its part, and leave no process behind."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from attrs import asdict, evolve
from importlib_metadata import version
from torch import distributed

from xllm.backend.discovery import Plugin
from xllm.config import TORCH_ENVIRONMENT, EngineConfig
from xllm.distributed.pinning import allowed_cpus, pinned
from xllm.distributed.placement import Placement
from xllm.distributed.process_groups import gloo_group, vendor_group
from xllm.distributed.rendezvous import Rendezvous
from xllm.errors import BackendError, describe
from xllm.models.checkpoint import Checkpoint
from xllm.models.sharding import Shard
from xllm.worker.loader import Ranks
from xllm.worker.worker import Worker, load_worker, start_backend

_OWN_SETTINGS = {
    "model",
    "draft_model",
    "device",
    "node_rank",
    "master_node_addr",
}  # which may differ between ranks
_EXIT_SECONDS = 5


class RankGroup:
    def __init__(self, config: EngineConfig, plugin: Plugin, index: int, place: Placement) -> None:
        self._config, self._plugin, self._place = config, plugin, place
        self._on_host, devices = (
            plugin.detection.capabilities.torch_device == "cpu",
            len(plugin.detection.devices),
        )
        self._index = index if self._on_host else index + place.local_rank
        if not self._on_host and (needed := self._index + place.workers + 1) > devices:
            raise BackendError(
                f"tp_size {config.tp_size} needs {needed} {plugin.name} devices here, but there are {devices}"
            )
        self.rendezvous = Rendezvous(place, config.tp_size, config.rank_timeout)
        self.orders: Any = None
        """The group over which rank 0 sends its orders."""
        self._global_group: Any = None
        self._workers = {place.rank + i: self._start(i, index) for i in range(1, place.workers + 1)}
        self.rendezvous.suspect = self._dead_worker

    @contextmanager
    def loading(self, checkpoint: Checkpoint) -> Iterator[Worker]:
        """Threads that start within this stay on the rank's cores. A failure within it ends every rank."""
        rendezvous = self.rendezvous
        try:
            with rendezvous.explaining():
                rendezvous.begin()
                rendezvous.agree(self._facts(checkpoint))
                machines = rendezvous.gather(here := [socket.gethostname(), allowed_cpus()])
                rivals = [rank for rank, machine in enumerate(machines) if machine == here]
                with pinned(rivals.index(rendezvous.rank), len(rivals) if self._on_host else 1):
                    yield self._load(checkpoint, sum(machine[0] == here[0] for machine in machines))
        except BaseException as error:
            rendezvous.report(describe(error))
            if self._place.hosts_store and not self._place.all_local:
                time.sleep(0.5)  # for other machines to read why
            self.close(cleanly=False)
            raise

    def close(self, *, cleanly: bool) -> None:
        """If `cleanly`, the workers have been told to stop."""
        self.rendezvous.suspect = lambda: None
        deadline = time.monotonic() + _EXIT_SECONDS * cleanly
        for worker in self._workers.values():
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(deadline - time.monotonic(), 0))
            with worker:  # which closes its input and waits
                worker.kill()
        self.rendezvous.end()
        if self._global_group is not None and cleanly:
            distributed.destroy_process_group()

    def _load(self, checkpoint: Checkpoint, on_this_machine: int) -> Worker:
        config, rendezvous = self._config, self.rendezvous
        backend = start_backend(config, checkpoint, self._plugin, self._index)
        group = self.orders = gloo_group(rendezvous, self._place)
        if (collective := backend.capabilities.collective) != "gloo":
            with backend.stream.scope():
                group = self._global_group = vendor_group(rendezvous, self._place, collective)
        shard = Shard(rendezvous.rank, config.tp_size, config.ep_size)
        ranks = Ranks(shard, group, on_this_machine, rendezvous.gather, rendezvous.agree)
        return load_worker(config, checkpoint, backend, ranks)

    def _facts(self, checkpoint: Checkpoint) -> dict[str, Any]:
        settings = {
            name: value for name, value in asdict(self._config).items() if name not in _OWN_SETTINGS
        }
        model = {
            f"the model's {name}": value
            for name, value in checkpoint.settings.items()
            if name[0] != "_"
        }
        versions = {f"the version of {name}": version(name) for name in ("xllm-core", "torch")}
        others = {"the backend": self._plugin.name, "draft_model": bool(self._config.draft_model)}
        return settings | model | versions | others

    def _start(self, offset: int, index: int) -> subprocess.Popen[bytes]:
        """In a session of its own, so that Ctrl-C lets rank 0 finish its requests."""
        place = evolve(
            self._place,
            rank=self._place.rank + offset,
            local_rank=offset,
            port=self.rendezvous.port,
        )
        config = evolve(self._config, device=f"{self._plugin.name}:{index}")
        job = {
            "config": asdict(config),
            "place": asdict(evolve(place, hosts_store=False, workers=0)),
        }
        environment = {
            **TORCH_ENVIRONMENT,
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONSAFEPATH": "1",
        }
        command = [sys.executable, "-m", "xllm.distributed.follower"]
        worker = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment, start_new_session=True
        )
        assert worker.stdin is not None
        worker.stdin.write(json.dumps(job).encode() + b"\n")
        worker.stdin.flush()
        return worker

    def _dead_worker(self) -> str | None:
        dead = (
            (rank, worker.returncode) for rank, worker in self._workers.items() if worker.poll()
        )
        return next((f"rank {rank} has ended with status {status}" for rank, status in dead), None)
