"""What one check has to work with: the backend, the reference, and a record of how they differ."""

from collections.abc import Callable
from typing import Any

from attrs import evolve

from xllm.backend import reference
from xllm.backend.active import Backend, Offer
from xllm.backend.discovery import Plugin
from xllm.backend.op import Op, OpSpec
from xllm.config import dtype_name
from xllm.conformance.timing import Timing, measure
from xllm.worker.selfcheck.compare import Comparison, Mismatch, as_tuple, require

__all__ = ["CheckContext", "Mismatch", "as_tuple", "require"]

_CALLS_PER_SAMPLE = 4


class CheckContext(Comparison):
    """The state of one check."""

    def __init__(self, plugin: Plugin, index: int, dtype: str, timed: bool) -> None:
        super().__init__(Backend(plugin, index, dtype, checkpoint_dtype="bfloat16"))
        self.backend.choose = self._choose
        self.plugin = plugin
        self.timed = timed
        self.judge = self._reference(torch_device="cpu", activation_dtype="float32")
        """The reference on the host, with the same storage type but float32 arithmetic."""

        self.case = "setting up"
        self.accepted = 0
        self.declined: list[str] = []
        self.kernel = 0
        """Which of a plugin's `Candidates` is being checked."""
        self.most_kernels = 1
        self.kernel_name = ""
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

    def race(self, factory: Callable[[Backend], Callable[..., Any]], *inputs: Any) -> None:
        """Time the op against the reference on the same device."""
        if self.timed and self.accepted and not self.kernel:
            self.case = "timing"
            own = self._time(factory, self.backend, inputs)
            self.times = own, self._time(factory, self._reference(), inputs)

    def _choose(self, offer: Offer) -> Any:
        names = list(offer.candidates.kernels)
        self.most_kernels = max(self.most_kernels, len(names))
        for name in names[self.kernel :] + names[: self.kernel]:
            if (op := offer.kernel(name)) is not None:
                self.kernel_name = name if len(names) > 1 else ""
                return op
        return None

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
