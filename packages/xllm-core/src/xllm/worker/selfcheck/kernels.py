"""The choice among a plugin's kernels for an op: the fastest of those that are right."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import msgspec
from torch import Tensor

from xllm.backend import AttentionSpec, Quantized, reference
from xllm.backend.active import Backend, Offer
from xllm.backend.sampling import SamplerSpec
from xllm.backend.wrapping import WrappedOp
from xllm.console import log
from xllm.errors import BackendError, DeviceError, describe
from xllm.worker.selfcheck.attention import attention_probe, fused_probe
from xllm.worker.selfcheck.calls import call_probes
from xllm.worker.selfcheck.compare import Comparison, Mismatch, Probe, Work
from xllm.worker.selfcheck.sampler import sampler_probe
from xllm.worker.selfcheck.verdicts import Verdict, VerdictCache

Settle = Callable[[str, Any], Any]
"""From a subject and this rank's JSON value to that of the first rank which gave one."""

_ROW_COUNTS = (1, 16, 128, 1024)
_FEW_ROW_COUNTS = (1, 37)  # where arithmetic is dear, or each shape costs a compilation
_TIMINGS = 3
_GAIN_TO_SWITCH = 1.03  # a smaller one may be noise, so the earlier candidate stays


class KernelChooser:
    """Stands in `Backend.choose` while a model loads. Ops of equal shapes are checked once."""

    def __init__(self, backend: Backend, cache: VerdictCache, settle: Settle | None) -> None:
        self.verdicts: dict[str, Verdict] = {}
        """By subject."""
        self._backend = backend
        self._cache = cache
        self._settle = settle
        self._made: dict[int, tuple[Any, object]] = {}
        """By its `id`, each op with its spec, since an op may be a part of a later one."""

    def __call__(self, offer: Offer) -> Any:
        if offer.provider.plugin.module is reference:
            return offer.candidates.first()

        names = list(offer.candidates.kernels)
        while names and (chosen := self._verdict(offer, names).chosen):
            # One may decline these weights, though it took others of their shape.
            declined = {name for _, name in chosen if offer.kernel(name) is None}
            if not declined:
                op = _by_rows({rows: offer.kernel(name) for rows, name in chosen})
                self._made[id(op)] = op, offer.spec
                return op
            names = [name for name in names if name not in declined]
        return None

    def _verdict(self, offer: Offer, names: list[str]) -> Verdict:
        weights = {name: self._signature(weight) for name, weight in offer.weights.items()}
        subject = repr((offer.provider.name, offer.spec, weights, names))
        if subject in self.verdicts:
            return self.verdicts[subject]

        verdict = self._cache.read(subject)
        if verdict is None:
            trial = _Trial(self._backend, offer, self._spec_of(offer.weights.get("attention")))
            verdict = trial.run(names)
            if not (verdict.chosen or verdict.wrong):  # all have declined, which proves nothing
                return verdict
            if trial.is_repeatable:
                self._cache.write(subject, verdict)

        self.verdicts[subject] = self._agreed(subject, offer, verdict)
        self._report(offer, self.verdicts[subject])
        return self.verdicts[subject]

    def _agreed(self, subject: str, offer: Offer, own: Verdict) -> Verdict:
        """Ranks must get the same bits from the ops that they all run, so they take one choice."""
        if self._settle is None:
            return own
        first = msgspec.convert(self._settle(subject, msgspec.to_builtins(own)), Verdict)
        if first.wrong.keys() != own.wrong.keys():
            raise BackendError(
                f"the op {offer.spec.name} of {offer.provider.name} is right on one rank's device "
                f"and wrong on another's: {first.wrong | own.wrong}"
            )
        return first

    def _report(self, offer: Offer, verdict: Verdict) -> None:
        op = {"op": offer.spec.name, "plugin": offer.provider.name}
        for kernel, reason in verdict.wrong.items():
            self._backend.failed_checks.add(offer.spec.name)
            named = {} if kernel == offer.provider.name else {"kernel": kernel}
            log.warning(
                "an op failed its start-up check, and is replaced", **op, **named, reason=reason
            )
        if len(offer.candidates.kernels) > 1:
            log.debug("kernels chosen", **op, spec=offer.spec, from_rows=dict(verdict.chosen))

    def _signature(self, weight: object) -> object:
        if isinstance(weight, Tensor):
            return weight.dtype, tuple(weight.shape)
        if isinstance(weight, Quantized):
            return weight.kind, weight.shape, weight.group, weight.order is None
        return type(weight).__qualname__, self._spec_of(weight)

    def _spec_of(self, op: object) -> object:
        _, spec = self._made.get(id(op), (None, None))
        return spec


class _Trial:
    """One run of an op's kernels against the reference and against the clock."""

    def __init__(self, backend: Backend, offer: Offer, fused_attention: object) -> None:
        self._comparison = Comparison(backend)
        self._offer = offer
        self._fused_attention = fused_attention
        self._has_raised = False

    @property
    def is_repeatable(self) -> bool:
        """An exception may have a cause that goes away, such as a missing compiler."""
        return self._comparison.conclusive and not self._has_raised

    def run(self, names: list[str]) -> Verdict:
        probes = self._probes()
        is_race = len(names) > 1 and not self._comparison.target.batch_invariant
        seconds: dict[str, list[float]] = {}
        wrong = {}
        for name in names:
            try:
                if self._offer.kernel(name) is not None:
                    works = [probe.run(name) for probe in probes]
                    seconds[name] = [self._seconds(work) for work in works if work and is_race]
            except Mismatch as mismatch:
                wrong[name] = str(mismatch)
            except Exception as error:
                self._survive(name, error)
                wrong[name] = describe(error)
            if seconds and not is_race:
                break
        return Verdict(self._fastest(seconds, [probe.rows for probe in probes]), wrong)

    def _probes(self) -> list[Probe]:
        comparison = self._comparison
        offer = self._offer
        capabilities = comparison.backend.capabilities
        is_dear = capabilities.torch_device == "cpu" or capabilities.static_shapes
        counts = _FEW_ROW_COUNTS if is_dear else _ROW_COUNTS

        if isinstance(offer.spec, SamplerSpec):
            return [sampler_probe(comparison, offer, offer.spec.vocab_size)]
        if isinstance(offer.spec, AttentionSpec):  # each of its probes has a decoding step
            return [attention_probe(comparison, offer, offer.spec, rows) for rows in counts[1::2]]
        if isinstance(self._fused_attention, AttentionSpec):
            return [fused_probe(comparison, offer, self._fused_attention, counts[1])]
        return call_probes(comparison, offer, counts)

    def _seconds(self, work: Work) -> float:
        with self._comparison.stream.scope():
            return min(self._comparison.backend.stream.seconds(work) for _ in range(_TIMINGS))

    def _survive(self, kernel: str, error: Exception) -> None:
        """Go on after a kernel's exception, unless it has left the device unusable."""
        self._has_raised = True
        try:
            if not isinstance(error, DeviceError):
                with self._comparison.stream.scope():
                    self._comparison.stream.fetch()
                return
        except Exception as second:
            error = second
        op = f"the op {self._offer.spec.name} (kernel {kernel})"
        raise DeviceError(f"{op} has left the device unusable: {describe(error)}") from error

    def _fastest(self, seconds: dict[str, list[float]], rows: list[int]) -> list[tuple[int, str]]:
        if not seconds:
            return []
        if any(len(times) < len(rows) for times in seconds.values()) or not rows:
            return [(0, next(iter(seconds)))]

        can_mix = self._offer.candidates.share_weights and "__call__" in self._offer.spec.methods
        if not can_mix:  # by the geometric mean, so that few rows count as much as many
            means = {name: math.prod(each) ** (1 / len(each)) for name, each in seconds.items()}
            return [(0, _least(means))]

        chosen: list[tuple[int, str]] = []
        for i, count in enumerate(rows):
            name = _least({name: times[i] for name, times in seconds.items()})
            if not chosen or chosen[-1][1] != name:
                chosen.append((math.isqrt(rows[i - 1] * count) + 1 if chosen else 0, name))
        return chosen


def _least(seconds: dict[str, float]) -> str:
    good_enough = min(seconds.values()) * _GAIN_TO_SWITCH
    return next(name for name, time in seconds.items() if time <= good_enough)


def _by_rows(ops: dict[int, Any]) -> Any:
    """One op from several, each by the number of rows from which it serves."""
    starts = list(ops)
    kernels = list(ops.values())
    if len(kernels) == 1:
        return kernels[0]

    def call(x: Tensor, *inputs: Any) -> Any:
        return kernels[bisect.bisect(starts, len(x)) - 1](x, *inputs)

    uncapturable = (op for op in kernels if not getattr(op, "capturable", True))
    return WrappedOp(next(uncapturable, kernels[0]), {"__call__": call})
