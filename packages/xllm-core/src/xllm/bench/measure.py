"""Runs a workload, and sums up its throughput and latency."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np

from xllm.bench.limit import Limit
from xllm.bench.subjects import Subject, Timing
from xllm.bench.workload import Prompt, Workload
from xllm.console import progress_bar

_MEMORY_POLL_SECONDS = 1.0
PERCENTILES = (50, 90, 99)


def measure(subject: Subject, workload: Workload, client_counts: list[int]) -> dict[str, Any]:
    """A run for each number of clients, in the form that `--json` prints."""
    hardware = subject.hardware()
    limit = Limit.measure(hardware) if hardware else None
    subject.complete("Warm up", 4)
    runs = [_run(subject, workload, clients, limit) for clients in client_counts]

    rates = {"bytes_per_second": limit.bytes_per_second, "flops": limit.flops} if limit else None
    return {"model": subject.name, "hardware_limit": rates, "runs": runs}


def _run(subject: Subject, workload: Workload, clients: int, limit: Limit | None) -> dict[str, Any]:
    prompts = workload.prompts(clients)
    timings, peak_memory = _send_all(subject, prompts, workload.output_tokens, clients)

    started = min(timing.started for timing in timings)
    seconds = max(timing.arrivals[-1] for timing in timings) - started
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    output_tokens = sum(timing.output_tokens for timing in timings)
    first_token = [timing.arrivals[0] - timing.started for timing in timings]
    whole_request = [timing.arrivals[-1] - timing.started for timing in timings]
    between_tokens = [
        later - earlier for timing in timings for earlier, later in pairwise(timing.arrivals)
    ]
    return {
        "clients": clients,
        "requests": len(timings),
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "output_tokens_per_second": output_tokens / seconds,
        "total_tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "first_token_ms": _percentiles_ms(first_token),
        "between_tokens_ms": _percentiles_ms(between_tokens),
        "request_ms": _percentiles_ms(whole_request),
        "share_of_hardware_limit": limit.seconds(timings, clients) / seconds if limit else None,
        "peak_device_memory_bytes": peak_memory,
    }


def _send_all(
    subject: Subject, prompts: list[Prompt], output_tokens: int, clients: int
) -> tuple[list[Timing], int | None]:
    """Each request's timing, and the most device memory that was seen in use meanwhile."""
    memory_readings = []
    pool = ThreadPoolExecutor(clients)
    with progress_bar() as bar:
        task = bar.add_task(f"{clients} at a time", total=len(prompts))
        futures = [pool.submit(subject.complete, prompt, output_tokens) for prompt in prompts]
        try:
            pending = set(futures)
            while pending:
                done, pending = wait(pending, _MEMORY_POLL_SECONDS)
                for future in done:
                    future.result()  # a request that failed ends the run
                bar.advance(task, len(done))
                memory_readings.append(subject.memory_used())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    peak_memory = max((used for used in memory_readings if used is not None), default=None)
    return [future.result() for future in futures], peak_memory


def _percentiles_ms(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {f"p{percent}": 1000 * float(np.percentile(seconds, percent)) for percent in PERCENTILES}
