"""What the engine itself costs, over a device that takes no time. This is what bounds a fast accelerator."""

import random
import time
from typing import Any

from xllm import SamplingParams
from xllm.engine.admission import Admission
from xllm.engine.cache.pages import PagePool
from xllm.engine.core import Engine
from xllm.engine.scheduler import Policy, Scheduler
from xllm.engine.step import Results

SEQUENCES, PROMPT, TOKENS = 256, 100, 128
POLICY = Policy(
    page_size=16,
    max_tokens=8192,
    max_sequences=SEQUENCES,
    max_chunk=8192,
    prefix_cache=True,
    max_prompt_beside_streams=1024,
)


class NullDevice:
    def forward(self, step: Any) -> None:
        pass

    def sample(self, samplings: Any, pooled_rows: Any) -> None:
        self._rows = sum(len(rows) for rows, _ in samplings)

    def collect(self) -> Results:
        return Results([7] * self._rows, [None] * self._rows)


def microseconds_per_token(requests: int) -> float:
    """Scheduling, building the step and its sampling, and making events, with all requests queued at the start."""
    rng, engine = (
        random.Random(0),
        Engine(Scheduler(PagePool(20_000), POLICY), NullDevice(), overlap=True),
    )
    admission = Admission(
        vocab_size=50_000,
        context=8192,
        pool_tokens=10**6,
        eos_tokens=frozenset(),
        sampling_defaults={},
        seeds=rng,
    )
    params = SamplingParams(max_tokens=TOKENS, temperature=0.7, top_k=40)
    admitted = [
        admission.admit(rng.choices(range(50_000), k=PROMPT), params) for _ in range(requests)
    ]
    started = time.perf_counter()
    for request in admitted:
        engine.add(request)
    while engine.requests:
        engine.step()
    return (time.perf_counter() - started) / (requests * TOKENS) * 1e6


def main() -> None:
    print("| Requests queued | Microseconds for each sequence and step |\n|---|---|")
    for requests in (SEQUENCES, 1_000, 10_000):
        print(f"| {requests:,} | {microseconds_per_token(requests):.1f} |")


if __name__ == "__main__":
    main()
