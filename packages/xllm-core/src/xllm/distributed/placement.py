"""Which rank this process is, and where the rendezvous is. It needs no torch."""

import os

from attrs import frozen

from xllm.config import EngineConfig
from xllm.errors import ConfigError

LOOPBACK = "127.0.0.1"
_DEFAULT_ADDRESS = f"{LOOPBACK}:19888"


@frozen(kw_only=True)
class Placement:
    """One process's position among the ranks."""

    rank: int
    local_rank: int = 0
    """Added to the index of the device."""
    host: str = LOOPBACK
    port: int = 0
    """Of the rendezvous store. With 0, rank 0 picks one."""
    hosts_store: bool = False
    children: int = 0
    """How many of the following ranks this process starts."""
    all_local: bool = False


def placement_of(config: EngineConfig) -> Placement:
    """For a process that the user or torchrun has started."""
    is_launched = os.environ.keys() >= {"RANK", "MASTER_ADDR", "MASTER_PORT"}
    if is_launched and os.environ.get("WORLD_SIZE", "1") != "1":
        return _from_torchrun(config)

    per_node = config.tp_size // config.nnodes
    if config.nnodes == 1:
        return Placement(rank=0, hosts_store=True, children=per_node - 1, all_local=True)

    host, _, port = (config.master_node_addr or _DEFAULT_ADDRESS).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ConfigError(f"master_node_addr must be HOST:PORT, not {config.master_node_addr!r}")
    return Placement(
        rank=config.node_rank * per_node,
        host=host.strip("[]"),
        port=int(port),
        hosts_store=config.node_rank == 0,
        children=per_node - 1,
    )


def follows(config: EngineConfig) -> bool:
    """Whether this process is a rank other than 0."""
    return config.tp_size > 1 and placement_of(config).rank > 0


def starts_all_ranks(config: EngineConfig) -> bool:
    """Whether this process starts the other ranks itself, if there are any."""
    return config.tp_size == 1 or placement_of(config).children == config.tp_size - 1


def _from_torchrun(config: EngineConfig) -> Placement:
    world_size = os.environ["WORLD_SIZE"]
    if world_size != str(config.tp_size):
        raise ConfigError(
            f"tp_size is {config.tp_size}, but the launcher's WORLD_SIZE is {world_size}"
        )
    rank = int(os.environ["RANK"])
    return Placement(
        rank=rank,
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        host=os.environ["MASTER_ADDR"],
        port=int(os.environ["MASTER_PORT"]),
        hosts_store=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        all_local=os.environ.get("LOCAL_WORLD_SIZE") == world_size,
    )
