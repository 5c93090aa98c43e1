"""The five workloads of the race. Standard library only, since the peers import it too."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from harness import Server, prose, timed

SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Workload(NamedTuple):
    """Requests, and how many of them are sent at a time."""

    clients: int
    jobs: list[tuple[str, int]]
    """A prompt and how many tokens to generate."""


Complete = Callable[[str, int], object]
"""Runs one job to its end."""

WARM_UP = Workload(1, [("Warm up", 8)])


def time_workload(complete: Complete, workload: Workload) -> float:
    prompts, token_counts = zip(*workload.jobs, strict=True)
    with ThreadPoolExecutor(workload.clients) as pool:
        return timed(lambda: list(pool.map(complete, prompts, token_counts)))


def time_all(complete: Complete, named: dict[str, Workload]) -> dict[str, float]:
    """The seconds of each workload, after a warm-up."""
    time_workload(complete, WARM_UP)
    return {name: time_workload(complete, workload) for name, workload in named.items()}


def http_client(server: Server) -> Complete:
    def complete(prompt: str, tokens: int) -> object:
        return list(server.stream({"prompt": prompt, "max_tokens": tokens, **SAMPLING}))

    return complete


def workloads(seed: int) -> dict[str, Workload]:
    rng = random.Random(seed)

    def jobs(count: int, words: range, tokens: range, prefix: str = "") -> list[tuple[str, int]]:
        return [(prefix + prose(rng, rng.choice(words)), rng.choice(tokens)) for _ in range(count)]

    return {
        "single": Workload(clients=1, jobs=jobs(3, words=range(20, 41), tokens=range(128, 129))),
        "prefill": Workload(clients=1, jobs=jobs(1, words=range(1800, 1801), tokens=range(1, 2))),
        "batch": Workload(clients=16, jobs=jobs(32, words=range(20, 101), tokens=range(32, 129))),
        "shared": Workload(
            clients=8,
            jobs=jobs(16, words=range(15, 41), tokens=range(32, 65), prefix=prose(rng, 700) + " "),
        ),
        "long": Workload(clients=1, jobs=jobs(1, words=range(6600, 6601), tokens=range(128, 129))),
    }
