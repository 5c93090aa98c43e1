"""What devices with a `torch.cuda`-like module have in common. Part of the plugin API; it imports torch.

`api` is that module: `torch.cuda`, `torch.npu` or `torch.mlu`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend.attention import BatchLayout
from xllm.backend.device import MemoryInfo, Target
from xllm.backend.graphs import Bucket, StepFunction, StepInputs, StepOutputs
from xllm.backend.hookspecs import hookimpl
from xllm.backend.ops import Embedding, Linear
from xllm.backend.quantized import Quantized
from xllm.backend.reference.collectives import GroupCollectives
from xllm.backend.reference.ops import Gated, Projection, RmsNorm, Rotary, keep_matrix
from xllm.backend.reference.quantized import Codes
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


class DeviceStream(Stream):
    """Copies go through pinned memory and do not block. torch keeps that memory until they are done."""

    def __init__(self, api: Any, index: int) -> None:
        self._api, self._index, self._stream = api, index, api.Stream(device=index)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self._api.device(self._index), self._api.stream(self._stream):
            yield

    def upload(self, buffer: Tensor, values: Tensor) -> None:
        buffer.copy_(values.pin_memory(), non_blocking=True)

    def download(self, values: Tensor) -> Tensor:
        return (
            torch.empty(values.shape, dtype=values.dtype)
            .pin_memory()
            .copy_(values, non_blocking=True)
        )

    def record(self, *values: Tensor) -> object:
        event = self._api.Event()
        event.record(self._stream)
        return event

    def wait(self, event: Any) -> None:
        event.synchronize()


class Sender:
    """Sends host arrays of 32-bit values to the device in one copy."""

    def __init__(self, stream: Stream, device: torch.device) -> None:
        self._stream, self._device = stream, device
        self._persistent: Tensor | None = None

    def __call__(self, *arrays: NDArray[Any], persistent: bool = False) -> list[Tensor]:
        """If `persistent`, for a graph: arrays of the same sizes land at the same addresses, and the last may vary."""
        starts = np.cumsum(
            [0, *(-(-array.size // 8) * 8 for array in arrays)]
        ).tolist()  # each aligned to 32 bytes
        packed = np.zeros(starts[-1], np.int32)
        for array, start in zip(arrays, starts, strict=False):
            packed[start : start + array.size] = array.reshape(-1).view(np.int32)
        if persistent and self._persistent is None:
            self._persistent = torch.zeros(PLAN_WORDS, dtype=torch.int32, device=self._device)
        shared = self._persistent if persistent else None
        buffer = (
            torch.empty(len(packed), dtype=torch.int32, device=self._device)
            if shared is None
            else shared
        )
        self._stream.upload(buffer[: len(packed)], torch.from_numpy(packed))
        views = (
            buffer[start : start + array.size].view(array.shape)
            for array, start in zip(arrays, starts, strict=False)
        )
        return [
            view.view(torch.float32) if a.dtype == np.float32 else view
            for view, a in zip(views, arrays, strict=True)
        ]


class PooledGraphs:
    """Graphs that share one memory pool."""

    def __init__(
        self,
        api: Any,
        graph_class: Any,
        bucket: Callable[[BatchLayout], Bucket | None],
        **options: Any,
    ) -> None:
        self._api, self._graph_class, self._bucket, self._options = (
            api,
            graph_class,
            bucket,
            options,
        )
        self._pool = api.graph_pool_handle()

    def bucket(self, layout: BatchLayout) -> Bucket | None:
        return self._bucket(layout)

    def capture(self, step: StepFunction, inputs: StepInputs, bucket: Bucket) -> StepFunction:
        step(inputs)  # compiles and loads what the graph will launch, which a capture may not do
        graph = self._graph_class()
        with self._api.graph(
            graph, pool=self._pool, stream=self._api.current_stream(), **self._options
        ):
            hidden = step(inputs).hidden

        def replay(inputs: StepInputs) -> StepOutputs:
            self.launch(graph, inputs.plan)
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
        self.api, self.stream = api, DeviceStream(api, index)

    @hookimpl
    def xllm_stream(self) -> Stream:
        return self.stream

    @hookimpl
    def xllm_memory_info(self, target: Target) -> MemoryInfo:
        return MemoryInfo(*self.api.mem_get_info(target.index))


def power_above(count: int, base: int = 2, least: int = 1) -> int:
    """The first of `least`, `least * base` and so on that is at least `count`."""
    while least < count:
        least *= base
    return least


def padded_tokens(count: int) -> int:
    """Powers of two up to 16, then steps that waste at most 15 rows or an eighth."""
    step = power_above(count) if count <= 16 else max(power_above(count) // 16, 16)
    return -(-count // step) * step


def decode_bucket(layout: BatchLayout) -> Bucket | None:
    """For kernels with a dense page table whose graphs hold one token of each sequence. The variant is its width."""
    tokens, width = (
        padded_tokens(layout.tokens),
        power_above(int(np.diff(layout.page_starts).max()), 4, least=16),
    )
    fits = (
        layout.tokens == layout.sequences and tokens <= 1024 and tokens * width <= PLAN_WORDS // 2
    )
    return Bucket(tokens, (width,)) if fits else None
