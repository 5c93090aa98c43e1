"""The toolkit for devices with a `torch.cuda`-like module. It imports torch.

`api` is that module: `torch.cuda`, `torch.npu` or `torch.mlu`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend.arithmetic import ceil_div, power_above
from xllm.backend.attention import BatchLayout
from xllm.backend.device import MemoryInfo, Target
from xllm.backend.graphs import Bucket, StepFunction, StepInputs, StepLimits, StepOutputs, StepShape
from xllm.backend.hookspecs import hookimpl
from xllm.backend.ops.activation import Gated
from xllm.backend.ops.linear import Embedding, Linear, Projection
from xllm.backend.ops.matrix import Codes, keep_matrix
from xllm.backend.ops.norm import RmsNorm
from xllm.backend.ops.rope import Rotary
from xllm.backend.quantized import Quantized
from xllm.backend.reference.collectives import GroupCollectives
from xllm.backend.reference.sampler import sample
from xllm.backend.signed_codes import SignedProjection, signed
from xllm.backend.streams import Stream

__all__ = [
    "PLAN_WORDS",
    "Codes",
    "DenseHooks",
    "DeviceHooks",
    "DeviceStream",
    "Gated",
    "GroupCollectives",
    "PooledGraphs",
    "Projection",
    "RmsNorm",
    "Rotary",
    "Sender",
    "SignedProjection",
    "decode_bucket",
    "keep_matrix",
    "padded_sizes",
    "padded_tokens",
    "power_above",
    "sample",
    "signed",
]

PLAN_WORDS = 1 << 22
"""The most int32 values in the plan of a graph."""

_ALIGNMENT_WORDS = 8  # 32 bytes
_MOST_DECODE_TOKENS = 1024
_LEAST_OUTPUT_ROWS = 2048
_FLUSHED_SHARE = 256  # this fraction of a device's memory is larger than its caches
_FLUSHES = 4


class DeviceStream(Stream):
    """A vendor's stream. Copies go through pinned memory, which torch keeps until they are done."""

    def __init__(self, api: Any, index: int) -> None:
        self._api = api
        self._index = index
        self._stream = api.Stream(device=index)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self._api.device(self._index), self._api.stream(self._stream):
            yield

    def upload(self, buffer: Tensor, values: Tensor) -> None:
        buffer.copy_(values.pin_memory(), non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        pinned = torch.empty(values.shape, dtype=values.dtype).pin_memory()
        return pinned.copy_(values, non_blocking=True)

    def record(self, *values: Tensor) -> object:
        event = self._api.Event()
        event.record(self._stream)
        return event

    def wait(self, event: Any) -> None:
        event.synchronize()

    def seconds(self, work: Callable[[], Tensor]) -> float:
        """The time as a graph would take it: without the host's launches, and with cold caches.

        The device is kept busy flushing its caches while the host queues the work.
        """
        _, total = self._api.mem_get_info(self._index)
        flushed = work().new_empty(total // _FLUSHED_SHARE, dtype=torch.uint8)
        start = self._api.Event(enable_timing=True)
        end = self._api.Event(enable_timing=True)
        for _ in range(_FLUSHES):
            flushed.zero_()

        start.record(self._stream)
        work()
        end.record(self._stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


class Sender:
    """Sends host arrays of 32-bit values to the device in one copy."""

    def __init__(self, stream: Stream, device: torch.device) -> None:
        self._stream = stream
        self._device = device
        self._persistent: Tensor | None = None

    def __call__(self, *arrays: NDArray[Any], persistent: bool = False) -> list[Tensor]:
        """The arrays on the device.

        `persistent` is for graphs: arrays of the same sizes then land at the same addresses, and
        only the last one's size may vary.
        """
        sizes = (ceil_div(array.size, _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS for array in arrays)
        *starts, total = accumulate(sizes, initial=0)
        packed = np.zeros(total, np.int32)
        for array, start in zip(arrays, starts, strict=True):
            packed[start : start + array.size] = array.reshape(-1).view(np.int32)

        buffer = self._buffer(total, persistent)
        self._stream.upload(buffer[:total], torch.from_numpy(packed))

        views = []
        for array, start in zip(arrays, starts, strict=True):
            view = buffer[start : start + array.size].view(array.shape)
            views.append(view.view(torch.float32) if array.dtype == np.float32 else view)
        return views

    def _buffer(self, words: int, persistent: bool) -> Tensor:
        if not persistent:
            return torch.empty(words, dtype=torch.int32, device=self._device)
        if self._persistent is None:
            self._persistent = torch.zeros(PLAN_WORDS, dtype=torch.int32, device=self._device)
        return self._persistent


class PooledGraphs:
    """Graphs that share one memory pool and one output buffer. `options` are for `api.graph`."""

    takes_named_inputs = True

    def __init__(
        self,
        api: Any,
        graph_class: Any,
        bucket: Callable[[BatchLayout], Bucket | None],
        *,
        max_graphs: int = 128,
        **options: Any,
    ) -> None:
        self.max_graphs = max_graphs
        self.held_bytes = 0
        self._api = api
        self._graph_class = graph_class
        self._bucket = bucket
        self._options = options
        self._pool = api.graph_pool_handle()
        self._outputs: dict[int, Tensor] = {}
        """By width, since a draft model may have another."""

    def bucket(self, layout: BatchLayout) -> Bucket | None:
        return self._bucket(layout)

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        # This compiles and loads what the graph will launch, which a capture may not do.
        hidden = self._output_like(step(inputs).hidden)

        free_before = self._free_bytes()
        graph = self._graph_class()
        stream = self._api.current_stream()
        with self._api.graph(graph, pool=self._pool, stream=stream, **self._options):
            hidden.copy_(step(inputs).hidden)
        self.held_bytes += max(free_before - self._free_bytes(), 0)

        def replay(inputs: StepInputs) -> StepOutputs:
            self.launch(graph, inputs.plans[0])
            return StepOutputs(hidden, inputs.caches)

        return replay

    def launch(self, graph: Any, plan: Any) -> None:
        graph.replay()

    def warm_up_shapes(self, limits: StepLimits) -> list[StepShape]:
        """Decoding at each padded size, then prompts alone and beside it, then long contexts.

        The largest of a kind come first, since smaller graphs can then reuse their memory.
        """
        decodes = [StepShape(count) for count in padded_sizes(limits.sequences)]
        decodes = decodes[: self.max_graphs][::-1]

        lengths = [count for count in padded_sizes(limits.tokens)[::-1] if count > 1]
        mixed = [StepShape(1, (count - 1,)) for count in lengths if count > 2]
        prompts = [StepShape(0, (count,)) for count in lengths]

        contexts = {min(4**power, limits.context) for power in range(5, 11)}
        long = [shape._replace(context=each) for each in sorted(contexts) for shape in decodes]
        return [*decodes, *mixed, *prompts, *long]

    def _output_like(self, hidden: Tensor) -> Tensor:
        """Leading rows of the shared buffer. If that is outgrown, older graphs keep the old one."""
        rows, width = hidden.shape
        if width not in self._outputs or len(self._outputs[width]) < rows:
            capacity = power_above(rows, least=_LEAST_OUTPUT_ROWS)
            self._outputs[width] = hidden.new_empty(capacity, width)
        return self._outputs[width][:rows]

    def _free_bytes(self) -> int:
        self._api.empty_cache()
        free, _ = self._api.mem_get_info(self._api.current_device())
        return int(free)


class DenseHooks:
    """Dense products through torch, and so through the vendor's BLAS."""

    def projection(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Embedding | None:
        return Projection(target, weight, bias)

    @hookimpl
    def xllm_embedding(self, target: Target, weight: Tensor | Quantized) -> Embedding | None:
        return self.projection(target, weight, None)

    @hookimpl
    def xllm_linear(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Linear | None:
        return self.projection(target, weight, bias)


class DeviceHooks(DenseHooks):
    """The hooks that are the same on all such devices."""

    def __init__(self, api: Any, index: int) -> None:
        if not index < api.device_count():
            raise RuntimeError(
                f"the driver shows {api.device_count()} usable device(s); check its installation"
            )
        self.api = api
        self.stream = DeviceStream(api, index)

    @hookimpl
    def xllm_stream(self) -> Stream:
        return self.stream

    @hookimpl
    def xllm_memory_info(self, target: Target) -> MemoryInfo:
        return MemoryInfo(*self.api.mem_get_info(target.index))

    @hookimpl
    def xllm_free_at_peak(self, target: Target, work: Callable[[], None]) -> int:
        """Torch's allocator keeps all that it has taken, until its cache is emptied."""
        self.api.empty_cache()
        work()
        free, _ = self.api.mem_get_info(target.index)
        self.api.empty_cache()
        return int(free)

    @hookimpl
    def xllm_runtime(self, target: Target) -> Mapping[str, str]:
        return {"device": self.api.get_device_name(target.index)}


def padded_tokens(count: int) -> int:
    """Powers of two up to 16, then steps that waste at most 15 rows or a fifth."""
    step = power_above(count) if count <= 16 else max(power_above(count) // 8, 16)
    return ceil_div(count, step) * step


def padded_sizes(most: int) -> list[int]:
    """A count for each value of `padded_tokens`, rising to `most`."""
    sizes = [1]
    while sizes[-1] < most:
        sizes.append(min(padded_tokens(sizes[-1] + 1), most))
    return sizes


def decode_bucket(layout: BatchLayout) -> Bucket | None:
    """The bucket of a step that only decodes, for kernels with a dense page table.

    Its variant is the width of that table.
    """
    tokens = padded_tokens(layout.tokens)
    width = power_above(int(np.diff(layout.page_starts).max()), 4, least=16)
    only_decodes = layout.tokens == layout.sequences
    fits = tokens <= _MOST_DECODE_TOKENS and tokens * width <= PLAN_WORDS // 2
    return Bucket(tokens, (width,)) if only_decodes and fits else None
