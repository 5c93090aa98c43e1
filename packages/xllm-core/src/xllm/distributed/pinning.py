"""Share a machine's cores out among its ranks."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from xllm.backend import host_threads
from xllm.models.sharding import share, team_of


def cores_of(place: int, places: int, allowed: set[int], root: Path = Path("/")) -> set[int]:
    """A rank stays within one NUMA node, or takes whole ones. A core's hardware threads stay together."""
    nodes: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for cpu in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = folder / "topology/thread_siblings_list"
        node = next((each.name for each in folder.glob("node*")), "")
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].add(cpu)
    by_node = [list(cores.values()) for cores in nodes.values()]
    if places <= len(by_node):
        return {
            cpu
            for node in share(len(by_node), place, places)
            for core in by_node[node]
            for cpu in core
        }
    home, place, places = team_of(place, places, len(by_node))
    own = share(len(by_node[home]), place, places)
    return {cpu for core in own or [own.start] for cpu in by_node[home][core]}


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


@contextmanager
def pinned(place: int, places: int) -> Iterator[None]:
    """Pin this thread for a while, and for good the threads that it starts meanwhile. Memory follows first use."""
    if places == 1 or not (allowed := set(allowed_cpus())):
        yield
        return
    threads = torch.get_num_threads()
    os.sched_setaffinity(0, cores_of(place, places, allowed))
    torch.set_num_threads(host_threads())
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        torch.set_num_threads(threads)
