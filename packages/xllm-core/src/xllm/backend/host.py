"""The cores and memory that this process may use, which in a container are not the machine's."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from xllm.backend.device import MemoryInfo
from xllm.backend.topology import physical_cores

# For cgroup v2 and v1: the files of the limit and the usage, and the statistic of its file cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def host_threads(root: Path = Path("/")) -> int:
    """One thread for each physical core that affinity allows, within the cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        threads = len(physical_cores(os.sched_getaffinity(0), root))
    else:
        threads = psutil.cpu_count(logical=False) or 1
    return max(min([threads, *_cpu_quotas(root)]), 1)


def host_memory(root: Path = Path("/")) -> MemoryInfo:
    """The machine's memory, within the cgroup's limit."""
    machine = psutil.virtual_memory()
    free = machine.available
    total = machine.total
    for limit, used in _memory_limits(root):
        free = min(free, max(limit - used, 0))
        total = min(total, limit)
    return MemoryInfo(free, total)


def _cpu_quotas(root: Path) -> Iterator[int]:
    """The whole cores that each cgroup with a quota allows."""
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max")
        if not words:  # cgroup v1
            words = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if words and words[0].isdigit():  # no quota is "max" or -1
            quota, period = map(int, words)
            yield quota // period


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each cgroup that has one, and its usage less what can be reclaimed."""
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, file_cache in _MEMORY_FILES:
            limit = _words(group / limit_file)
            usage = _words(group / usage_file)
            if limit and usage and limit[0].isdigit():
                statistics = dict(line.split() for line in _lines(group / "memory.stat"))
                yield int(limit[0]), int(usage[0]) - int(statistics.get(file_cache, 0))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of each cgroup that holds this process, ancestors included."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists none
            hierarchy = root / "sys/fs/cgroup" / controllers
            group = Path(path.lstrip("/"))
            yield from (hierarchy / each for each in (group, *group.parents))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _words(path: Path) -> list[str]:
    return [word for line in _lines(path) for word in line.split()]
