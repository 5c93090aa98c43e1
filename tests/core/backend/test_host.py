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


V2, V1 = (
    {"proc/self/cgroup": "0::/pod/box\n"},
    {"proc/self/cgroup": "3:cpu,cpuacct:/box\n2:memory:/box\n"},
)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (V2 | {"sys/fs/cgroup/pod/box/cpu.max": "max 100000"}, 8),
        (
            V2
            | {
                "sys/fs/cgroup/pod/cpu.max": "350000 100000",
                "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            },
            3,
        ),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            V1
            | {
                f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{k}_us": v
                for k, v in [("quota", "200"), ("period", "100")]
            },
            2,
        ),
        (
            V1
            | {
                f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{k}_us": v
                for k, v in [("quota", "-1"), ("period", "100")]
            },
            8,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
                for i in range(8)
            },
            4,
        ),
    ],
)
def test_threads_follow_affinity_and_the_quota(system, files, threads):
    assert host_threads(system(files)) == threads


def test_memory_follows_the_cgroup_and_counts_its_file_cache_as_free(system):
    group = {
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "anon 400\ninactive_file 300\n",
    }
    assert host_memory(
        system(V2 | {f"sys/fs/cgroup/pod/{k}": v for k, v in group.items()})
    ) == MemoryInfo(600, 1000)


def test_memory_in_a_version_1_cgroup(system):
    group = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "250"}
    assert host_memory(
        system(V1 | {f"sys/fs/cgroup/memory/box/{k}": v for k, v in group.items()})
    ) == MemoryInfo(750, 1000)


def test_memory_without_a_limit_is_the_machines(system):
    root = system(
        V2 | {"sys/fs/cgroup/pod/memory.max": "max", "sys/fs/cgroup/pod/memory.current": "5"}
    )
    assert host_memory(root).total == psutil.virtual_memory().total
