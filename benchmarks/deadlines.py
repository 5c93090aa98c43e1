"""The share of deadlines met under each strategy: the real scheduler on a simulated clock."""

import random
from collections import deque
from typing import Any, NamedTuple

from attrs import evolve

from harness import print_header, print_row
from overhead import POLICY, VOCAB_SIZE, NullDevice
from xllm import SamplingParams
from xllm.engine.admission import Admission
from xllm.engine.cache.layout import CacheLayout, GroupSpec
from xllm.engine.cache.pages import PagePool
from xllm.engine.core import Engine
from xllm.engine.messages import Request
from xllm.engine.scheduler import Scheduler
from xllm.worker.executor import LocalExecutor

REQUESTS = 600
STEP_SECONDS = 0.010
TOKEN_SECONDS = 0.0001
LOADS = (0.7, 1.0, 1.5, 2.0)
"""The arriving tokens, as a share of what steps with no cost but `TOKEN_SECONDS` would compute."""
PROMPT_TOKENS = (100, 4000)
OUTPUT_TOKENS = (20, 100)
DEADLINES = ({"ttft_slo_ms": 1000, "tpot_slo_ms": 50}, {"ttft_slo_ms": 5000, "tpot_slo_ms": 200})


class TimedDevice(NullDevice):
    """A runner whose steps move a clock on."""

    now = 0.0

    def forward(self, step: Any) -> None:
        self.now += STEP_SECONDS + TOKEN_SECONDS * len(step.tokens)


class Outcome(NamedTuple):
    """Of one request."""

    first_on_time: bool
    rest_on_time: bool
    seconds_to_first: float


def arrivals(load: float) -> list[tuple[float, Request]]:
    """A Poisson process, with the same requests at every load."""
    rng = random.Random(0)
    admission = Admission(
        vocab_size=VOCAB_SIZE,
        context=8192,
        pool_tokens=10**6,
        eos_tokens=frozenset(),
        sampling_defaults={},
        seeds=rng,
    )
    mean_seconds = TOKEN_SECONDS * (sum(PROMPT_TOKENS) + sum(OUTPUT_TOKENS)) / 2

    now = 0.0
    timed = []
    for number in range(REQUESTS):
        now += rng.expovariate(load / mean_seconds)
        params = SamplingParams(max_tokens=rng.randint(*OUTPUT_TOKENS), **rng.choice(DEADLINES))
        timed.append((now, admission.admit([number] * rng.randint(*PROMPT_TOKENS), params)))
    return timed


def simulate(timed: list[tuple[float, Request]], *, deadlines: bool) -> tuple[list[Outcome], float]:
    """Also returns when the last request ended."""
    device = TimedDevice()
    layout = CacheLayout([GroupSpec(PagePool(20_000))])
    scheduler = Scheduler(layout, evolve(POLICY, deadlines=deadlines), lambda: device.now)
    engine = Engine(scheduler, LocalExecutor(device))

    coming = deque(timed)
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    while coming or engine.requests:
        if not engine.requests:
            device.now = max(device.now, coming[0][0])
        while coming and coming[0][0] <= device.now:
            engine.add(coming.popleft()[1])
        for event in engine.step():
            first.setdefault(event.request_id, device.now)
            last[event.request_id] = device.now

    outcomes = []
    for arrival, request in timed:
        params = request.params
        wait = first[request.id] - arrival
        interval = (last[request.id] - first[request.id]) / (request.max_tokens - 1)
        on_time = 1000 * wait <= params.ttft_slo_ms, 1000 * interval <= params.tpot_slo_ms
        outcomes.append(Outcome(*on_time, wait))
    return outcomes, device.now


def main() -> None:
    shares = "First token met", "Between tokens met", "Both met"
    print_header("Load", "Strategy", *shares, "Longest wait, s", "All done, s")
    for load in LOADS:
        timed = arrivals(load)
        for strategy in ("fcfs", "deadline"):
            outcomes, end = simulate(timed, deadlines=strategy == "deadline")
            firsts, rests, waits = zip(*outcomes, strict=True)
            both = [each.first_on_time and each.rest_on_time for each in outcomes]
            met = [f"{sum(flags) / REQUESTS:.0%}" for flags in (firsts, rests, both)]
            print_row(f"{load:g}", f"`{strategy}`", *met, f"{max(waits):.0f}", f"{end:.0f}")


if __name__ == "__main__":
    main()
