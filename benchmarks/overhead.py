"""The engine's own cost, on a device that takes no time. This bounds a fast accelerator."""

import random
import time
from typing import Any

from harness import print_header, print_row
from xllm import SamplingParams
from xllm.engine.admission import Admission
from xllm.engine.cache.layout import CacheLayout, GroupSpec
from xllm.engine.cache.pages import PagePool
from xllm.engine.commands import Results
from xllm.engine.core import Engine
from xllm.engine.scheduler import Policy, Scheduler
from xllm.worker.executor import LocalExecutor

SEQUENCES = 256
PROMPT_TOKENS = 100
OUTPUT_TOKENS = 128
VOCAB_SIZE = 50_000
POLICY = Policy(
    page_size=16,
    max_tokens=8192,
    max_sequences=SEQUENCES,
    max_chunk=8192,
    prefix_cache=True,
    max_prompt_beside_streams=1024,
)


class NullDevice:
    """A runner that samples the same token for every row."""

    def forward(self, step: Any) -> None:
        pass

    def sample(self, samplings: Any, pooled_rows: Any) -> None:
        self._rows = sum(len(each.rows) for each in samplings)

    def collect(self) -> Results:
        return Results([7] * self._rows, [None] * self._rows)


def microseconds_per_token(requests: int) -> float:
    """Scheduling, building steps and making events, with all requests queued at the start."""
    rng = random.Random(0)
    layout = CacheLayout([GroupSpec(PagePool(20_000))])
    engine = Engine(Scheduler(layout, POLICY), LocalExecutor(NullDevice()), overlap=True)
    admission = Admission(
        vocab_size=VOCAB_SIZE,
        context=8192,
        pool_tokens=10**6,
        eos_tokens=frozenset(),
        sampling_defaults={},
        seeds=rng,
    )
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0.7, top_k=40)
    prompts = [rng.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS) for _ in range(requests)]
    admitted = [admission.admit(prompt, params) for prompt in prompts]

    started = time.perf_counter()
    for request in admitted:
        engine.add(request)
    while engine.requests:
        engine.step()
    return (time.perf_counter() - started) / (requests * OUTPUT_TOKENS) * 1e6


def main() -> None:
    print_header("Requests queued", "Microseconds for each sequence and step")
    for requests in (SEQUENCES, 1_000, 10_000):
        print_row(f"{requests:,}", f"{microseconds_per_token(requests):.1f}")


if __name__ == "__main__":
    main()
