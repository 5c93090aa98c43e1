"""The probes of ops whose specs say how to call them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from xllm.backend.active import Offer
from xllm.backend.cases import Call, Case
from xllm.worker.selfcheck.compare import Comparison, Probe, Work, as_tuple


def call_probes(comparison: Comparison, offer: Offer, row_counts: Sequence[int]) -> list[Probe]:
    """In the model's shapes, or else on the op's conformance cases."""
    return [*_own_shapes(comparison, offer, row_counts)] or [*_cases(comparison, offer)]


def _own_shapes(comparison: Comparison, offer: Offer, row_counts: Sequence[int]) -> Iterator[Probe]:
    data = comparison.data
    judge = cache(lambda: offer.spec.reference(data.host, **offer.weights))
    for rows in row_counts:
        if calls := list(offer.spec.probe(data, rows, **offer.weights)):
            yield _probe(comparison, offer, calls, judge, timed=True)


def _cases(comparison: Comparison, offer: Offer) -> Iterator[Probe]:
    """Those with this very spec, if there are any."""
    cases = list(offer.spec.cases(comparison.data))
    for case in [case for case in cases if case.spec == offer.spec] or cases:
        if own := comparison.backend.offer(offer.provider, case.spec, case.weights):
            yield _probe(comparison, own, case.calls, _judge(comparison, case))


def _judge(comparison: Comparison, case: Case) -> Callable[[], Any]:
    return lambda: case.spec.reference(comparison.data.host, **case.weights)


def _probe(
    comparison: Comparison,
    offer: Offer,
    calls: Sequence[Call],
    judge: Callable[[], Any],
    *,
    timed: bool = False,
) -> Probe:
    expected = [as_tuple((call.judge or call.through(judge()))(*call.inputs)) for call in calls]

    def run(kernel: str) -> Work | None:
        op = offer.kernel(kernel)
        if op is None:
            return None

        tolerance = comparison.allowed(op)
        for call, rights in zip(calls, expected, strict=True):
            results = comparison.run(call.through(op), *call.inputs, strided=call.strided)
            for got, right in zip(map(call.judged, results), rights, strict=True):
                if call.elementwise:
                    comparison.compare(got, right, tolerance=tolerance, floor=0)
                else:
                    comparison.compare_rows(got, right, tolerance)
        return comparison.work(calls[0].through(op), *calls[0].inputs) if timed else None

    return Probe(len(calls[0].inputs[0]) if timed else 0, run)
