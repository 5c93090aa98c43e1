"""The roofline: the least time in which the hardware could do a run."""

import time
from collections.abc import Callable

import torch
from attrs import frozen

from xllm.backend import ceil_div, host_threads
from xllm.bench.subjects import Hardware, Timing
from xllm.engine.stats import ModelSize

_REPEATS = 8
_ACCELERATOR_BYTES_PER_SECOND = 3e11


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
            bytes_per_second = memory_bandwidth(hardware.device)
            # An accelerator reaches its peak only on a product that would keep a CPU for minutes.
            side = 8192 if bytes_per_second > _ACCELERATOR_BYTES_PER_SECOND else 1536
            return cls(
                hardware.size, bytes_per_second, matmul_flops(hardware.device, hardware.dtype, side)
            )

    def seconds(self, timings: list[Timing], clients: int) -> float:
        """The least time for these requests, with attention left out.

        Every step reads the weights once, and every token is multiplied by them.
        """
        size = self.size
        prefill_tokens = sum(timing.prompt_tokens - timing.cached_tokens for timing in timings)
        output_tokens = sum(timing.output_tokens for timing in timings)
        decode_tokens = output_tokens - len(timings)  # a reply's last token is never fed back
        longest_reply = max(timing.output_tokens for timing in timings)
        steps = max(ceil_div(output_tokens, clients), longest_reply)

        bytes_read = steps * (size.body + size.head) * size.bytes_per_parameter
        multiply_adds = (prefill_tokens + decode_tokens) * size.body + output_tokens * size.head
        return max(bytes_read / self.bytes_per_second, 2 * multiply_adds / self.flops)


def memory_bandwidth(device: str) -> float:
    """The best of three ways to read a matrix that is larger than any cache."""
    matrix = torch.ones(2**17, 1024, device=device)
    seconds = min(
        fastest(lambda: matrix.sum()),
        fastest(lambda: matrix @ matrix[0]),
        fastest(lambda: matrix.view(8, -1).sum(1)),
    )
    return matrix.nbytes / seconds


def matmul_flops(device: str, dtype: str, side: int) -> float:
    square = torch.rand(side, side, device=device, dtype=getattr(torch, dtype))
    return 2 * side**3 / fastest(lambda: square @ square)


def fastest(work: Callable[[], torch.Tensor]) -> float:
    def once() -> float:
        started = time.perf_counter()
        work().flatten()[0].item()  # waits for the device
        return time.perf_counter() - started

    return min(once() for _ in range(_REPEATS))
