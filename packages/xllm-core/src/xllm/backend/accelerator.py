"""The toolkit for devices with a `torch.cuda`-like module. It imports torch.

`api` is that module: `torch.cuda`, `torch.npu` or `torch.mlu`.
"""

from collections.abc import Callable, Iterator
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
from xllm.backend.graphs import Bucket, StepFunction, StepInputs, StepOutputs
from xllm.backend.hookspecs import hookimpl
from xllm.backend.ops.activation import Gated
from xllm.backend.ops.linear import Embedding, Linear, Projection
from xllm.backend.ops.matrix import Codes, keep_matrix
from xllm.backend.ops.norm import RmsNorm
from xllm.backend.ops.rope import Rotary
from xllm.backend.quantized import Quantized
from xllm.backend.reference.collectives import GroupCollectives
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
    "decode_bucket",
    "keep_matrix",
    "padded_tokens",
    "power_above",
]

PLAN_WORDS = 1 << 22
"""The most int32 values in the plan of a graph."""

_ALIGNMENT_WORDS = 8  # 32 bytes
_MOST_DECODE_TOKENS = 1024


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
    """Graphs that share one memory pool."""

    takes_named_inputs = True

    def __init__(
        self,
        api: Any,
        graph_class: Any,
        bucket: Callable[[BatchLayout], Bucket | None],
        **options: Any,
    ) -> None:
        self._api = api
        self._graph_class = graph_class
        self._bucket = bucket
        self._options = options
        self._pool = api.graph_pool_handle()

    def bucket(self, layout: BatchLayout) -> Bucket | None:
        return self._bucket(layout)

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        step(inputs)  # compiles and loads what the graph will launch, which a capture may not do
        graph = self._graph_class()
        stream = self._api.current_stream()
        with self._api.graph(graph, pool=self._pool, stream=stream, **self._options):
            hidden = step(inputs).hidden

        def replay(inputs: StepInputs) -> StepOutputs:
            self.launch(graph, inputs.plans[0])
            return StepOutputs(hidden, inputs.caches)

        return replay

    def launch(self, graph: Any, plan: Any) -> None:
        graph.replay()


class DenseHooks:
    """Dense products through torch, and so through the vendor's BLAS."""

    def projection(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Embedding:
        return Projection(target, weight, bias)

    @hookimpl
    def xllm_embedding(self, target: Target, weight: Tensor | Quantized) -> Embedding:
        return self.projection(target, weight, None)

    @hookimpl
    def xllm_linear(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None
    ) -> Linear:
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


def padded_tokens(count: int) -> int:
    """Powers of two up to 16, then steps that waste at most 15 rows or an eighth."""
    step = power_above(count) if count <= 16 else max(power_above(count) // 16, 16)
    return ceil_div(count, step) * step


def decode_bucket(layout: BatchLayout) -> Bucket | None:
    """The bucket of a step that only decodes, for kernels with a dense page table.

    Its variant is the width of that table.
    """
    tokens = padded_tokens(layout.tokens)
    width = power_above(int(np.diff(layout.page_starts).max()), 4, least=16)
    only_decodes = layout.tokens == layout.sequences
    fits = tokens <= _MOST_DECODE_TOKENS and tokens * width <= PLAN_WORDS // 2
    return Bucket(tokens, (width,)) if only_decodes and fits else None
