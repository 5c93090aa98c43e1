"""Share a machine's cores out among its ranks."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from xllm.backend import host_threads
from xllm.backend.topology import cpu_folder, physical_cores
from xllm.models.sharding import group_of, share


def cores_of(index: int, ranks: int, allowed: set[int], root: Path = Path("/")) -> set[int]:
    """The CPUs for one of so many ranks.

    A rank stays within one NUMA node, or takes whole ones. A core's hardware threads stay together.
    """
    nodes = _numa_nodes(allowed, root)
    if ranks <= len(nodes):
        cores = [core for node in share(len(nodes), index, ranks) for core in nodes[node]]
    else:
        home, index_in_node, ranks_in_node = group_of(index, ranks, len(nodes))
        own = share(len(nodes[home]), index_in_node, ranks_in_node)
        cores = [nodes[home][core] for core in own or [own.start]]
    return {cpu for core in cores for cpu in core}


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextmanager
def pinned(index: int, ranks: int) -> Iterator[None]:
    """Pin this thread for a while, and for good the threads that it starts meanwhile.

    Memory follows first use. The thread's affinity and torch's thread count are restored.
    """
    allowed = set(allowed_cpus())
    if ranks == 1 or not allowed:
        yield
        return

    threads = torch.get_num_threads()
    _move_to(cores_of(index, ranks, allowed))
    torch.set_num_threads(min(threads, host_threads()))
    try:
        yield
    finally:
        _move_to(allowed)
        torch.set_num_threads(threads)


def _move_to(cpus: set[int]) -> None:
    with suppress(OSError):  # a sandbox may refuse
        os.sched_setaffinity(0, cpus)


def _numa_nodes(cpus: set[int], root: Path) -> list[list[list[int]]]:
    """The cores of each node."""
    nodes = defaultdict(list)
    for core in physical_cores(cpus, root):
        node = next((link.name for link in cpu_folder(core[0], root).glob("node*")), "")
        nodes[node].append(core)
    return list(nodes.values())
