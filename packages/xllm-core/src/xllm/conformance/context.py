"""What one check has to work with: the backend, the reference, and a record of how they differ."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import Code, Quantized, reference
from xllm.backend.active import Backend
from xllm.backend.discovery import Plugin
from xllm.config import dtype_name
from xllm.engine.stats import DeviceStats
from xllm.worker.stream import CheckedStream

Op = TypeVar("Op")

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
_NARROW_TOLERANCE = 2e-3  # a third of that of float16, whose rounding errors are twice as large


class Mismatch(Exception):
    """The backend gave a wrong answer."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


class CheckContext:
    def __init__(self, plugin: Plugin, index: int, dtype: str, timed: bool) -> None:
        self.plugin, self.timed = plugin, timed
        self.backend = Backend(plugin, index, dtype, checkpoint_dtype="bfloat16")
        self.target, self.stream = (
            self.backend.target,
            CheckedStream(self.backend.stream, DeviceStats()),
        )
        self.judge = self._reference(torch_device="cpu", activation_dtype="float32")
        """The reference on the host, with the same storage type but float32 arithmetic."""
        self.case, self.accepted, self.declined = "setting up", 0, list[str]()
        self.error: float | None = None
        self.speedup: float | None = None
        self._random = torch.Generator().manual_seed(0)
        self._narrow = False

    @property
    def tolerance(self) -> float:
        return max(
            _TOLERANCE[self.target.activation_dtype], _NARROW_TOLERANCE if self._narrow else 0
        )

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """float32 values that both the storage and the activation type hold exactly."""
        values = torch.randn(*shape, generator=self._random) * scale
        return values.to(self.target.dtype).to(self.target.activation_dtype).float()

    def weight(self, *shape: int) -> Tensor:
        return self.random(*shape, scale=shape[-1] ** -0.5).to(self.target.dtype)

    def matrix(self, *shape: int) -> Tensor:
        """A weight for products."""
        self._narrow = self.backend.capabilities.narrow_products and self.target.dtype.itemsize == 2
        return self.weight(*shape)

    def quantized(self, kind: Code, group: int, *shape: int, ordered: bool = True) -> Quantized:
        self._narrow, groups = (
            self.backend.capabilities.narrow_products,
            (*shape[:-1], -(-shape[-1] // group)),
        )
        levels = 16 if kind == "int4" else 256
        codes, zeros = (self.integers(levels, *each).to(torch.uint8) for each in (shape, groups))
        if kind == "fp8":
            codes, zeros = (
                (self.random(*shape) ** 3).to(torch.float8_e4m3fn),
                torch.zeros_like(zeros),
            )
        order = None if ordered else torch.randperm(shape[-1], generator=self._random).int()
        scales = self.random(*groups) / (4 if kind == "fp8" else levels)
        return Quantized(
            kind=kind, codes=codes, scales=scales, zeros=zeros, group=group, order=order
        )

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._random, dtype=torch.int32)

    def make(self, case: str, factory: Callable[[Backend], Op]) -> tuple[Op, Op] | None:
        """The backend's op and the judge's, or `None` if the backend declines."""
        self.case = case
        self.backend.fallbacks.clear()
        op = factory(self.backend)
        if self.backend.fallbacks:
            self.declined.append(case)
            return None
        self.accepted += 1
        return op, factory(self.judge)

    def place(self, value: Any, *, strided: bool = False) -> Any:
        """A copy on the device, within the stream's scope. Strided rows are how models pass parts of a projection."""
        if not isinstance(value, Tensor):
            return value
        dtype = self.target.activation_dtype if value.is_floating_point() else value.dtype
        if strided and value.ndim == 2:
            return self.place(torch.cat([value, torch.full((len(value), 8), torch.nan)], dim=1))[
                :, : value.shape[1]
            ]
        return self.stream.place(value.to(dtype), self.target.device)

    def run(self, op: Callable[..., Any], *inputs: Any, strided: bool = False) -> list[Tensor]:
        with self.stream.scope():
            result = op(*(self.place(value, strided=strided) for value in inputs))
            return self.stream.fetch(*(result if isinstance(result, tuple) else [result]))

    def agree(
        self, op: Callable[..., Any], judge: Callable[..., Any], *inputs: Any, strided: bool = False
    ) -> None:
        expected = judge(*inputs)
        expected = expected if isinstance(expected, tuple) else [expected]
        for pair in zip(self.run(op, *inputs, strided=strided), expected, strict=True):
            self.compare(*pair)

    def compare(
        self,
        got: Tensor,
        expected: Tensor,
        *,
        tolerance: float | None = None,
        floor: float | None = None,
    ) -> None:
        """Each difference is taken relative to the value plus `floor`, by default the values' typical size."""
        require(
            got.shape == expected.shape,
            f"the shape is {tuple(got.shape)}, not {tuple(expected.shape)}",
        )
        floor = float(expected.square().mean().sqrt()) + 1e-30 if floor is None else floor
        error = float(
            ((got.float() - expected).abs() / (expected.abs() + floor)).nan_to_num(torch.inf).max()
        )
        self.error, tolerance = max(error, self.error or 0), tolerance or self.tolerance
        require(
            error <= tolerance,
            f"differs from the reference by {error:.2g}, where {tolerance:g} is allowed",
        )

    def race(self, factory: Callable[[Backend], Callable[..., Any]], *inputs: Any) -> None:
        """Time the op against the reference on the same device."""
        if not self.timed or not self.accepted:
            return
        self.case, times = "timing", []
        for backend in (self._reference(), self.backend):
            with self.stream.scope():
                op, placed = factory(backend), list(map(self.place, inputs))
                times.append(min(self._seconds(op, placed) for _ in range(4)))
        self.speedup = times[0] / times[1]

    def _seconds(self, op: Callable[..., Any], inputs: list[Any]) -> float:
        started = time.perf_counter()
        for _ in range(4):
            result = op(*inputs)
        self.stream.fetch((result[0] if isinstance(result, tuple) else result)[:1])
        return time.perf_counter() - started

    def _reference(self, **changes: Any) -> Backend:
        own = reference.xllm_detect()
        capabilities = evolve(
            self.backend.capabilities, features=own.capabilities.features, **changes
        )
        plugin = Plugin("reference", evolve(own, capabilities=capabilities), reference)
        return Backend(plugin, self.target.index, dtype_name(self.target.dtype))
