"""Every rank but 0. Run as a program, this is a worker, which reads its job from standard input."""

import gc
import json
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from xllm.backend.discovery import discover, select
from xllm.config import EngineConfig
from xllm.console import configure_logging, log
from xllm.distributed.placement import Placement

if TYPE_CHECKING:
    from xllm.distributed.rank_group import RankGroup
    from xllm.worker.model_runner import ModelRunner


def follow(config: EngineConfig, place: Placement) -> None:
    """Returns when rank 0 closes."""
    from xllm.distributed.rank_group import RankGroup
    from xllm.models.checkpoint import Checkpoint

    checkpoint, rank_group = (
        Checkpoint(config.model, config.backend),
        RankGroup(config, *select(discover(), config.device), place),
    )

    def abandon(failure: str) -> NoReturn:
        log.error("exiting", rank=place.rank, reason=failure)
        rank_group.rendezvous.report(failure)
        rank_group.close(cleanly=False)
        os._exit(1)  # the main thread may be stuck in a collective

    rank_group.rendezvous.on_failure = abandon
    with rank_group.loading(checkpoint) as device:
        gc.freeze()
        gc.enable()
        log.info("following rank 0", rank=place.rank)
        _obey(rank_group, device.runners)
    rank_group.close(cleanly=True)


def _obey(rank_group: "RankGroup", runners: list["ModelRunner"]) -> None:
    from xllm.distributed import serialization

    unchecked = None
    while order := serialization.receive(rank_group.orders):
        runner = runners[int(order.pop("runner")[0])]
        if "tokens" in order:
            runner.forward(serialization.to_step(order))
            continue
        if unchecked:
            unchecked.collect()  # for the device's status
        (unchecked := runner).sample(serialization.to_samplings(order), [])


def _work() -> None:
    """Its input stays open for as long as the process that started it lives."""
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    configure_logging("critical")  # its failures are rank 0's to report
    gc.disable()
    try:
        follow(EngineConfig(**job["config"]), Placement(**job["place"]))
    except Exception:
        time.sleep(1)  # so that the reason is read from the store before the exit is noticed
        raise
    os._exit(0)


if __name__ == "__main__":
    _work()
