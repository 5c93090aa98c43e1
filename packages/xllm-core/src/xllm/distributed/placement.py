"""Which rank this process is, and where the ranks meet. It needs no torch."""

import os

from attrs import frozen

from xllm.config import EngineConfig
from xllm.errors import ConfigError

LOOPBACK = "127.0.0.1"
_USUAL_ADDRESS = f"{LOOPBACK}:19888"


@frozen(kw_only=True)
class Placement:
    rank: int
    local_rank: int = 0
    """Added to the index of the device."""
    host: str = LOOPBACK
    port: int = 0
    """Of the store where they meet. With 0, rank 0 picks one."""
    hosts_store: bool = False
    workers: int = 0
    """How many of the following ranks this process starts."""
    all_local: bool = False


def placement_of(config: EngineConfig) -> Placement:
    """For a process that the user or torchrun has started."""
    environment = os.environ
    if (
        environment.keys() >= {"RANK", "MASTER_ADDR", "MASTER_PORT"}
        and environment.get("WORLD_SIZE", "1") != "1"
    ):
        if environment["WORLD_SIZE"] != str(config.tp_size):
            raise ConfigError(
                f"tp_size is {config.tp_size}, but the launcher's WORLD_SIZE is {environment['WORLD_SIZE']}"
            )
        all_local = environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]
        return Placement(
            rank=(rank := int(environment["RANK"])),
            local_rank=int(environment.get("LOCAL_RANK", 0)),
            host=environment["MASTER_ADDR"],
            port=int(environment["MASTER_PORT"]),
            hosts_store=rank == 0 and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            all_local=all_local,
        )
    each = config.tp_size // config.nnodes
    if config.nnodes == 1:
        return Placement(rank=0, hosts_store=True, workers=each - 1, all_local=True)
    host, _, port = (config.master_node_addr or _USUAL_ADDRESS).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"master_node_addr must be HOST:PORT, not {config.master_node_addr!r}")
    rank = config.node_rank * each
    return Placement(
        rank=rank, host=host.strip("[]"), port=int(port), hosts_store=rank == 0, workers=each - 1
    )


def follows(config: EngineConfig) -> bool:
    return config.tp_size > 1 and placement_of(config).rank > 0
