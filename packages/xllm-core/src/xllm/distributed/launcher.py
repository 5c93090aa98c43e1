"""Starts the other ranks of this machine as processes, and leaves none behind."""

import json
import subprocess
import time
from contextlib import suppress

from attrs import asdict, evolve

from xllm.config import EngineConfig
from xllm.distributed.placement import Placement
from xllm.processes import start_module

_KILL_SECONDS = 1  # a process that is stuck in a driver survives even SIGKILL


class Launcher:
    """The processes of the ranks that follow this one on its machine."""

    def __init__(self, config: EngineConfig, parent: Placement) -> None:
        self._processes = {}
        for offset in range(1, parent.children + 1):
            rank = parent.rank + offset
            placement = evolve(parent, rank=rank, local_rank=offset, hosts_store=False, children=0)
            self._processes[rank] = _start(config, placement)

    def failure(self) -> str | None:
        for rank, process in self._processes.items():
            if process.poll():
                return f"rank {rank} has ended with status {process.returncode}"
        return None

    def stop(self, grace_seconds: float) -> None:
        """Kill those that have not exited by themselves within so long."""
        deadline = time.monotonic() + grace_seconds
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()

        for process in self._processes.values():
            assert process.stdin is not None
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_KILL_SECONDS)


def _start(config: EngineConfig, placement: Placement) -> subprocess.Popen[bytes]:
    process = start_module("xllm.distributed.follower", stdin=subprocess.PIPE)
    assert process.stdin is not None
    job = {"config": asdict(config), "placement": asdict(placement)}
    process.stdin.write(json.dumps(job).encode() + b"\n")
    process.stdin.flush()
    return process
