"""The process groups of torch.distributed."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from xllm.distributed.placement import LOOPBACK, Placement
from xllm.distributed.rendezvous import Rendezvous
from xllm.errors import ConfigError

_TIMEOUT = timedelta(minutes=10)  # a last resort: a lost rank is noticed by its heartbeat


def gloo_group(rendezvous: Rendezvous, placement: Placement) -> Any:
    """A gloo group that is not torch's global one, so that a program may have others."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_create_gloo_group, rendezvous, placement).result()


def vendor_group(rendezvous: Rendezvous, placement: Placement, collective: str) -> Any:
    """A group on a vendor's collective, which can be had only as torch's global group."""
    if distributed.is_initialized():
        raise ConfigError(
            f"tp_size on {collective} needs torch.distributed to itself, "
            "but it is initialized already"
        )
    if placement.all_local:
        library = collective.rpartition(":")[2].upper()
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    store = distributed.PrefixStore("device", rendezvous.store)
    distributed.init_process_group(
        collective, store=store, rank=rendezvous.rank, world_size=rendezvous.size, timeout=_TIMEOUT
    )
    return distributed.group.WORLD


def _create_gloo_group(rendezvous: Rendezvous, placement: Placement) -> Any:
    """Changes the calling thread's scheduling policy, so it gets a thread of its own."""
    with suppress(AttributeError, OSError):  # not Linux, or a sandbox
        # gloo's thread inherits this. Otherwise it takes the core from a sender that holds its
        # lock, and spins for a whole time slice: 3 ms for each exchange instead of 0.1.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    gloo: Any = distributed.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    where = {"interface": interface} if interface else {"hostname": _own_address(placement)}
    options = gloo._Options()
    options._devices = [gloo.create_device(**where)]
    options._timeout = _TIMEOUT
    options._threads = 1
    store = distributed.PrefixStore("gloo", rendezvous.store)
    return gloo(store, rendezvous.rank, rendezvous.size, options)


def _own_address(placement: Placement) -> str:
    """That of the interface which leads to rank 0. Connecting a datagram socket sends nothing."""
    if placement.all_local:
        return LOOPBACK
    addresses = socket.getaddrinfo(placement.host, placement.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = addresses[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
