"""Running an op on the device, and comparing its results with the reference's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xllm.backend.active import Backend
from xllm.backend.cases import CaseData
from xllm.engine.stats import DeviceStats
from xllm.worker.stream import CheckedStream

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}

Work = Callable[[], Tensor]
"""Queues an op on inputs that are on the device already, and returns one of its results.

Call it within the stream's scope.
"""


class Mismatch(Exception):
    """The backend gave a wrong answer."""


class Probe(NamedTuple):
    """One test of an op's kernels."""

    rows: int
    run: Callable[[str], Work | None]
    """From a kernel's name to the work to time, if any. Raises `Mismatch` if it is wrong."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


def require_within(error: float, tolerance: float) -> None:
    complaint = f"differs from the reference by {error:.2g}, where {tolerance:g} is allowed"
    require(error <= tolerance, complaint)


def require_same_shape(got: Tensor, expected: Tensor) -> None:
    shapes = f"the shape is {tuple(got.shape)}, not {tuple(expected.shape)}"
    require(got.shape == expected.shape, shapes)


def as_tuple(results: Any) -> tuple[Any, ...]:
    """Without optional results that the op has not given."""
    if not isinstance(results, tuple):
        return (results,)
    return tuple(each for each in results if each is not None)


class Comparison:
    """A backend, with seeded inputs for its ops and a record of how far their results are off."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.target = backend.target
        self.stream = CheckedStream(backend.stream, DeviceStats())
        self.data = CaseData(self.target)
        self.tolerance = _TOLERANCE[self.target.activation_dtype]
        self.error: float | None = None
        """The largest so far."""
        self.conclusive = True
        """False once right results have been all zero or not finite, as odd weights make them."""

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

    def work(self, op: Callable[..., Any], *inputs: Any) -> Work:
        with self.stream.scope():
            on_device = list(map(self.to_device, inputs))
        return lambda: as_tuple(op(*on_device))[0]

    def compare(
        self,
        got: Tensor,
        expected: Tensor,
        *,
        tolerance: float | None = None,
        floor: float | None = None,
    ) -> None:
        """Require that they agree, relative to each value plus `floor` (default: a typical one)."""
        require_same_shape(got, expected)
        if floor is None:
            floor = float(expected.square().mean().sqrt()) + 1e-30
        errors = (got.float() - expected).abs() / (expected.abs() + floor)
        error = float(errors.nan_to_num(torch.inf).max())
        self.error = max(error, self.error or 0)
        require_within(error, tolerance or self.tolerance)

    def compare_rows(self, got: Tensor, expected: Tensor, tolerance: float) -> None:
        """Require that each row agrees, relative to its norm.

        Unlike `compare`, this suits real weights, whose outliers make single values far off.
        """
        require_same_shape(got, expected)
        got = got.reshape(len(got), -1).float()
        expected = expected.reshape(len(got), -1).float()
        norms = expected.norm(dim=1)
        if not (norms.isfinite().all() and norms.any()):
            self.conclusive = False
            return

        errors = (got - expected).norm(dim=1) / norms.clamp(min=float(norms.mean()) / 10)
        require_within(float(errors.nan_to_num(torch.inf).max()), tolerance)

    def allowed(self, op: object) -> float:
        """The start-up check's tolerance. It is wide, since a false alarm costs a fast kernel."""
        return max(self.tolerance, 0.02, getattr(op, "tolerance", 0.0))
