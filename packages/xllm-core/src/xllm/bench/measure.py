"""Run a workload and sum it up."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np

from xllm.bench.limit import Limit
from xllm.bench.subjects import Subject, Timing
from xllm.bench.workload import Workload
from xllm.console import progress_bar

_MEMORY_INTERVAL = 1.0


def measure(subject: Subject, workload: Workload, client_counts: list[int]) -> dict[str, Any]:
    hardware = subject.hardware()
    limit = Limit.measure(hardware) if hardware else None
    subject.complete("Warm up", 4)
    runs = [_run(subject, workload, clients, limit) for clients in client_counts]
    rates = limit and {"bytes_per_second": limit.bytes_per_second, "flops": limit.flops}
    return {"model": subject.name, "hardware_limit": rates, "runs": runs}


def _run(subject: Subject, workload: Workload, clients: int, limit: Limit | None) -> dict[str, Any]:
    prompts, memory, pool = workload.prompts(clients), [], ThreadPoolExecutor(clients)
    with progress_bar() as bar:
        task, started = (
            bar.add_task(f"{clients} at a time", total=len(prompts)),
            time.perf_counter(),
        )
        futures = [
            pool.submit(subject.complete, prompt, workload.output_tokens) for prompt in prompts
        ]
        try:
            pending = set(futures)
            while pending:
                done, pending = wait(pending, _MEMORY_INTERVAL)
                bar.advance(task, len([future.result() for future in done]))
                memory.append(subject.memory_used())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    timings: list[Timing] = [future.result() for future in futures]
    seconds = max(timing.arrivals[-1] for timing in timings) - started
    prompt_tokens, output_tokens = (
        sum(t.prompt_tokens for t in timings),
        sum(t.output_tokens for t in timings),
    )
    return {
        "clients": clients,
        "requests": len(timings),
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "output_tokens_per_second": output_tokens / seconds,
        "total_tokens_per_second": (prompt_tokens + output_tokens) / seconds,
        "first_token_ms": _percentiles([t.arrivals[0] - t.started for t in timings]),
        "between_tokens_ms": _percentiles(
            [b - a for t in timings for a, b in pairwise(t.arrivals)]
        ),
        "request_ms": _percentiles([t.arrivals[-1] - t.started for t in timings]),
        "share_of_hardware_limit": limit and limit.seconds(timings, clients) / seconds,
        "peak_device_memory_bytes": max(
            (used for used in memory if used is not None), default=None
        ),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    return (
        {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99)}
        if seconds
        else None
    )
