"""The process groups of torch.distributed."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from torch import distributed

from xllm.distributed.placement import LOOPBACK, Placement
from xllm.distributed.rendezvous import Rendezvous
from xllm.errors import ConfigError

_TIMEOUT = timedelta(minutes=10)  # a last resort: a lost rank is noticed by its pulse


def gloo_group(rendezvous: Rendezvous, place: Placement) -> Any:
    """One that is not torch's global group, so that a program may have others."""

    def create() -> Any:
        if hasattr(os, "SCHED_BATCH"):
            # gloo's thread inherits this. Otherwise it takes the core from a sender that holds its lock, and
            # spins for a whole time slice: 3 ms for each exchange instead of 0.1.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gloo: Any = distributed.ProcessGroupGloo
        options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
        where = {"interface": interface} if interface else {"hostname": _own_address(place)}
        options._devices, options._timeout, options._threads = (
            [gloo.create_device(**where)],
            _TIMEOUT,
            1,
        )
        return gloo(
            distributed.PrefixStore("gloo", rendezvous.store),
            rendezvous.rank,
            rendezvous.size,
            options,
        )

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()


def vendor_group(rendezvous: Rendezvous, place: Placement, collective: str) -> Any:
    """Vendors' collectives can be had only as torch's global group."""
    if distributed.is_initialized():
        raise ConfigError(
            f"tp_size on {collective} needs torch.distributed to itself, but it is initialized already"
        )
    if place.all_local:
        os.environ.setdefault(f"{collective.rpartition(':')[2].upper()}_SOCKET_IFNAME", "lo")
    store = distributed.PrefixStore("device", rendezvous.store)
    distributed.init_process_group(
        collective, store=store, rank=rendezvous.rank, world_size=rendezvous.size, timeout=_TIMEOUT
    )
    return distributed.group.WORLD


def _own_address(place: Placement) -> str:
    """That of the interface which leads to rank 0. Connecting a datagram socket sends nothing."""
    if place.all_local:
        return LOOPBACK
    family, kind, _, _, address = socket.getaddrinfo(
        place.host, place.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
