"""The race's batch workload on one core, on two as two ranks, and on two as one rank."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from harness import MODEL, serve
from workloads import SAMPLING, workloads

LAYOUTS = {
    "One rank on one core": (1, 1),
    "Two ranks, a core each": (2, 2),
    "One rank on two cores": (1, 2),
}


def seconds(ranks: int, cores: int, seed: int) -> float:
    clients, jobs = workloads(seed)["batch"]
    with serve(
        MODEL, f"--tp-size={ranks}", cores=set(sorted(os.sched_getaffinity(0))[:cores])
    ) as server:

        def complete(prompt: str, count: int) -> None:
            list(server.stream({"prompt": prompt, "max_tokens": count, **SAMPLING}))

        complete("Warm up", 8)
        with ThreadPoolExecutor(clients) as pool:
            started = time.perf_counter()
            list(pool.map(complete, *zip(*jobs, strict=True)))
            return time.perf_counter() - started


def main() -> None:
    runs = [[seconds(*layout, seed) for layout in LAYOUTS.values()] for seed in range(3)]
    medians = list(map(statistics.median, zip(*runs, strict=True)))
    print("| | Seconds | Speed-up |\n|---|---|---|")
    for name, median in zip(LAYOUTS, medians, strict=True):
        print(f"| {name} | {median:.1f} | {medians[0] / median:.2f} |")


if __name__ == "__main__":
    main()
