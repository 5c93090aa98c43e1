"""Which of the machine's CPUs are hardware threads of one core."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def cpu_folder(cpu: int, root: Path) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def physical_cores(cpus: Iterable[int], root: Path) -> list[list[int]]:
    """These CPUs, grouped by core. One whose siblings are unknown counts as a core."""
    cores = defaultdict(list)
    for cpu in sorted(cpus):
        try:
            siblings = (cpu_folder(cpu, root) / "topology/thread_siblings_list").read_text()
        except OSError:
            siblings = ""
        cores[siblings.strip() or cpu].append(cpu)
    return list(cores.values())
