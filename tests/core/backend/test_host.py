"""The threads and memory that a process may use, read from a made-up /proc and /sys."""

import os

import psutil
import pytest

from xllm.backend import MemoryInfo, host_memory, host_threads


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def cgroup_v2(files):
    """A process in the group pod/box, with these files under /sys/fs/cgroup."""
    return {"proc/self/cgroup": "0::/pod/box\n"} | under_cgroup_root(files)


def cgroup_v1(files):
    return {"proc/self/cgroup": "3:cpu,cpuacct:/box\n2:memory:/box\n"} | under_cgroup_root(files)


def under_cgroup_root(files):
    return {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def v1_quota(quota, period):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": period}
    return cgroup_v1(files)


FOUR_CORES_OF_TWO_THREADS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}"
    for cpu in range(8)
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (cgroup_v2({"pod/box/cpu.max": "max 100000"}), 8),
        (cgroup_v2({"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000"}), 3),
        (cgroup_v2({"cpu.max": "50000 100000"}), 1),
        (v1_quota("200", period="100"), 2),
        (v1_quota("-1", period="100"), 8),
        (FOUR_CORES_OF_TWO_THREADS, 4),
    ],
)
def test_threads_follow_affinity_and_the_quota(system, files, threads):
    assert host_threads(system(files)) == threads


def test_memory_follows_the_cgroup_and_counts_its_file_cache_as_free(system):
    files = {
        "pod/memory.max": "1000",
        "pod/memory.current": "700",
        "pod/memory.stat": "anon 400\ninactive_file 300\n",
    }
    assert host_memory(system(cgroup_v2(files))) == MemoryInfo(free=600, total=1000)


def test_memory_in_a_version_1_cgroup(system):
    files = {"memory/box/memory.limit_in_bytes": "1000", "memory/box/memory.usage_in_bytes": "250"}
    assert host_memory(system(cgroup_v1(files))) == MemoryInfo(free=750, total=1000)


def test_memory_without_a_limit_is_the_machines(system):
    root = system(cgroup_v2({"pod/memory.max": "max", "pod/memory.current": "5"}))
    assert host_memory(root).total == psutil.virtual_memory().total
