"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from xllm.backend.device import MemoryInfo

# For cgroup v2 and v1: the files of the limit and the usage, and the reclaimable part of that usage.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def host_threads(root: Path = Path("/")) -> int:
    """One thread for each physical core that affinity allows, within the cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        topology = root / "sys/devices/system/cpu"
        siblings = {
            cpu: _words(topology / f"cpu{cpu}/topology/thread_siblings_list")
            for cpu in os.sched_getaffinity(0)
        }
        threads = len({words or cpu for cpu, words in siblings.items()})
    else:
        threads = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(
            group / "cpu.cfs_period_us"
        )
        if quota and quota[0].isdigit():
            threads = min(threads, int(quota[0]) // int(quota[1]))
    return max(threads, 1)


def host_memory(root: Path = Path("/")) -> MemoryInfo:
    """The machine's memory, within the cgroup's limit."""
    machine = psutil.virtual_memory()
    free, total = machine.available, machine.total
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, reclaimable in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                stat = _words(group / "memory.stat")
                used = int(usage[0]) - int(
                    dict(zip(stat[::2], stat[1::2], strict=True)).get(reclaimable, 0)
                )
                free, total = min(free, max(int(limit[0]) - used, 0)), min(total, int(limit[0]))
    return MemoryInfo(free, total)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of each cgroup that holds this process, ancestors included."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents)
            )


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _words(path: Path) -> tuple[str, ...]:
    return tuple(word for line in _lines(path) for word in line.split())
