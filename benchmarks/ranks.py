"""The race's batch workload on one core, on two as two ranks, and on two as one rank."""

import os
import statistics

from harness import MODEL, print_header, print_row, serve
from workloads import http_client, time_all, workloads

SEEDS = range(3)
LAYOUTS = {
    "One rank on one core": {"ranks": 1, "cores": 1},
    "Two ranks, a core each": {"ranks": 2, "cores": 2},
    "One rank on two cores": {"ranks": 1, "cores": 2},
}


def time_batch(seed: int, ranks: int, cores: int) -> float:
    allowed = sorted(os.sched_getaffinity(0))
    with serve(MODEL, f"--tp-size={ranks}", cores=allowed[:cores]) as server:
        return time_all(http_client(server), {"batch": workloads(seed)["batch"]})["batch"]


def main() -> None:
    runs: dict[str, list[float]] = {name: [] for name in LAYOUTS}
    for seed in SEEDS:  # the layouts take turns, so that a slow minute does not fall on one
        for name, layout in LAYOUTS.items():
            runs[name].append(time_batch(seed, **layout))

    baseline = statistics.median(runs["One rank on one core"])
    print_header("", "Seconds", "Speed-up")
    for name, seconds in runs.items():
        median = statistics.median(seconds)
        print_row(name, f"{median:.1f}", f"{baseline / median:.2f}")


if __name__ == "__main__":
    main()
