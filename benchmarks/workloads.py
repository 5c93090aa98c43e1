"""The four workloads of the race. Standard library only, since the peers import it too."""

import random
from typing import Any, NamedTuple

from harness import prose

SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Workload(NamedTuple):
    clients: int
    jobs: list[tuple[str, int]]
    """A prompt and how many tokens to generate."""


def workloads(seed: int) -> dict[str, Workload]:
    rng = random.Random(seed)

    def jobs(count: int, words: range, tokens: range, prefix: str = "") -> list[tuple[str, int]]:
        return [(prefix + prose(rng, rng.choice(words)), rng.choice(tokens)) for _ in range(count)]

    return {
        "single": Workload(1, jobs(3, range(20, 41), range(128, 129))),
        "prefill": Workload(1, jobs(1, range(1800, 1801), range(1, 2))),
        "batch": Workload(16, jobs(32, range(20, 101), range(32, 129))),
        "shared": Workload(8, jobs(16, range(15, 41), range(32, 65), prose(rng, 700) + " ")),
    }
