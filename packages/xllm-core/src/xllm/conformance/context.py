"""What one check has to work with: the backend, the reference, and a record of how they differ."""

from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import reference
from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.backend.discovery import Plugin
from xllm.backend.op import Op, OpSpec
from xllm.config import dtype_name
from xllm.conformance.timing import Timing, measure
from xllm.engine.stats import DeviceStats
from xllm.worker.stream import CheckedStream

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
_CALLS_PER_SAMPLE = 4


class Mismatch(Exception):
    """The backend gave a wrong answer."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


class CheckContext:
    """The state of one check."""

    def __init__(self, plugin: Plugin, index: int, dtype: str, timed: bool) -> None:
        self.plugin = plugin
        self.timed = timed
        self.backend = Backend(plugin, index, dtype, checkpoint_dtype="bfloat16")
        self.target = self.backend.target
        self.stream = CheckedStream(self.backend.stream, DeviceStats())
        self.data = CaseData(self.target)
        self.tolerance = _TOLERANCE[self.target.activation_dtype]
        self.judge = self._reference(torch_device="cpu", activation_dtype="float32")
        """The reference on the host, with the same storage type but float32 arithmetic."""

        self.case = "setting up"
        self.accepted = 0
        self.declined: list[str] = []
        self.error: float | None = None
        self.times: tuple[Timing, Timing] | None = None
        """The backend's, and the reference's."""

    def close(self) -> None:
        self.backend.close()

    def begin(self, case: str) -> None:
        """Start a case that the backend has accepted."""
        self.case = case
        self.accepted += 1

    def make(self, case: str, spec: OpSpec[Op], **weights: Any) -> tuple[Op, Op] | None:
        """The backend's op and the judge's, or `None` if the backend declines."""
        self.case = case
        self.backend.declined.clear()
        op = self.backend.make(spec, **weights)
        if self.backend.declined:
            self.declined.append(case)
            return None
        self.begin(case)
        return op, self.judge.make(spec, **weights)

    def to_device(self, value: Any, *, strided: bool = False) -> Any:
        """A copy of a tensor on the device. Call it within the stream's scope."""
        if not isinstance(value, Tensor):
            return value
        if strided and value.ndim == 2 and value.is_floating_point():
            padded = torch.cat([value, torch.full((len(value), 8), torch.nan)], dim=1)
            return self.to_device(padded)[:, : value.shape[1]]
        dtype = self.target.activation_dtype if value.is_floating_point() else value.dtype
        return self.stream.to_device(value.to(dtype), self.target.device)

    def run(self, op: Callable[..., Any], *inputs: Any, strided: bool = False) -> list[Tensor]:
        """The op's results for host inputs, back on the host."""
        with self.stream.scope():
            results = op(*(self.to_device(value, strided=strided) for value in inputs))
            return self.stream.fetch(*as_tuple(results))

    def compare(
        self,
        got: Tensor,
        expected: Tensor,
        *,
        tolerance: float | None = None,
        floor: float | None = None,
    ) -> None:
        """Require that they agree, relative to each value plus `floor` (default: a typical one)."""
        shapes = f"the shape is {tuple(got.shape)}, not {tuple(expected.shape)}"
        require(got.shape == expected.shape, shapes)

        if floor is None:
            floor = float(expected.square().mean().sqrt()) + 1e-30
        errors = (got.float() - expected).abs() / (expected.abs() + floor)
        error = float(errors.nan_to_num(torch.inf).max())
        self.error = max(error, self.error or 0)

        tolerance = tolerance or self.tolerance
        complaint = f"differs from the reference by {error:.2g}, where {tolerance:g} is allowed"
        require(error <= tolerance, complaint)

    def race(self, factory: Callable[[Backend], Callable[..., Any]], *inputs: Any) -> None:
        """Time the op against the reference on the same device."""
        if self.timed and self.accepted:
            self.case = "timing"
            own = self._time(factory, self.backend, inputs)
            self.times = own, self._time(factory, self._reference(), inputs)

    def _time(
        self, factory: Callable[[Backend], Callable[..., Any]], backend: Backend, inputs: Any
    ) -> Timing:
        def work() -> None:
            for _ in range(_CALLS_PER_SAMPLE):
                results = op(*on_device)
            self.stream.fetch(as_tuple(results)[0][:1])

        with self.stream.scope():
            op = factory(backend)
            on_device = list(map(self.to_device, inputs))
            return measure(work, _CALLS_PER_SAMPLE)

    def _reference(self, **changes: Any) -> Backend:
        """The reference backend, with this backend's device and types but for `changes`."""
        own = reference.xllm_detect()
        capabilities = evolve(self.backend.capabilities, features=own.features, **changes)
        plugin = Plugin("reference", evolve(own, capabilities=capabilities), reference)
        return Backend(plugin, self.target.index, dtype_name(self.target.dtype))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
