"""Every rank but 0. Run as a program, it reads its settings from standard input."""

import json
import os
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from xllm.backend.discovery import discover, select
from xllm.config import EngineConfig
from xllm.console import configure_logging, log
from xllm.distributed.placement import Placement
from xllm.distributed.serialization import damaged
from xllm.engine.commands import Draft, Sample
from xllm.worker import heap
from xllm.worker.executor import LocalExecutor

if TYPE_CHECKING:
    from xllm.distributed.channel import CommandChannel
    from xllm.distributed.rank_group import RankGroup


def follow(config: EngineConfig, placement: Placement) -> None:
    """Load this rank's part of the model, and run rank 0's commands until it closes."""
    with ExitStack() as stack:
        with heap.loading():
            # These bring in torch, which is faster without the garbage collector.
            from xllm.distributed.rank_group import RankGroup
            from xllm.models.checkpoint import Checkpoint

            plugin, index = select(
                discover(), config.device, config.extensions, config.plugin_options
            )
            features = plugin.detection.capabilities.features
            checkpoint = Checkpoint.of(config, features)
            rank_group = RankGroup(config, plugin, index, placement)
            rank_group.rendezvous.heartbeat.on_failure = partial(_abandon, rank_group)
            worker = stack.enter_context(rank_group.loading(checkpoint))
        log.info("following rank 0", rank=placement.rank)
        _run_commands(rank_group.commands, worker.executors())
    rank_group.close()
    worker.backend.close()


def _abandon(rank_group: "RankGroup", failure: str) -> NoReturn:
    log.error("exiting", rank=rank_group.rendezvous.rank, reason=failure)
    rank_group.abort(failure)
    os._exit(1)  # the main thread may be stuck in a collective


def _run_commands(commands: "CommandChannel", executors: list[LocalExecutor]) -> None:
    uncollected = None
    while message := commands.receive():
        if message.model >= len(executors):
            raise damaged(f"there is no model {message.model}")
        executor = executors[message.model]

        if isinstance(message.command, Sample | Draft):
            if uncollected:
                uncollected.collect()  # for the device's status
            uncollected = executor
        executor.submit(message.command)


def _exit_with_parent() -> None:
    """Standard input stays open for as long as the process that started this one lives."""
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging("critical")  # its failures are rank 0's to report
    try:
        follow(EngineConfig(**job["config"]), Placement(**job["placement"]))
    except Exception:
        time.sleep(1)  # so that the reason is read from the store before the exit is noticed
        raise
    os._exit(0)


if __name__ == "__main__":
    _main()
