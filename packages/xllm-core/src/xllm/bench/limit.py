"""The least time in which the hardware could do a run."""

import math
import time
from collections.abc import Callable

import torch
from attrs import frozen

from xllm.backend import host_threads
from xllm.bench.subjects import Hardware, Timing
from xllm.engine.stats import ModelSize


@frozen
class Limit:
    """Memory bandwidth and arithmetic rate, as the best that torch reaches on the device."""

    size: ModelSize
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, hardware: Hardware) -> "Limit":
        torch.set_num_threads(host_threads())
        with hardware.scope():
            block = torch.ones(2**17, 1024, device=hardware.device)  # larger than any cache
            reading = min(
                map(
                    _fastest,
                    [
                        lambda: block.sum(),
                        lambda: block @ block[0],
                        lambda: block.view(8, -1).sum(1),
                    ],
                )
            )
            side = (
                8192 if block.nbytes / reading > 3e11 else 1536
            )  # large enough to reach an accelerator's peak
            square = torch.rand(
                side, side, device=hardware.device, dtype=getattr(torch, hardware.dtype)
            )
            return cls(
                hardware.size,
                block.nbytes / reading,
                2 * side**3 / _fastest(lambda: square @ square),
            )

    def seconds(self, timings: list[Timing], clients: int) -> float:
        """Every step reads the weights once, and every token is multiplied by them. Attention is left out."""
        size, sampled = self.size, sum(timing.output_tokens for timing in timings)
        computed = sum(t.prompt_tokens - t.cached_tokens + t.output_tokens - 1 for t in timings)
        steps = max(math.ceil(sampled / clients), *(timing.output_tokens for timing in timings))
        reading = steps * (size.body + size.head) * size.bytes_per_parameter / self.bytes_per_second
        return max(reading, 2 * (computed * size.body + sampled * size.head) / self.flops)


def _fastest(work: Callable[[], torch.Tensor]) -> float:
    def once() -> float:
        started = time.perf_counter()
        work().flatten()[0].item()
        return time.perf_counter() - started

    return min(once() for _ in range(8))
