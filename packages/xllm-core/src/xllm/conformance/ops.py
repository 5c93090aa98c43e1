"""The checks of ops that bring their own cases."""

from collections.abc import Iterable
from typing import Any

from xllm.backend import OpSpec, Quantized, ops
from xllm.backend.cases import Call, Case
from xllm.backend.ops.linear import LinearSpec
from xllm.conformance.context import CheckContext, as_tuple

_NARROW_TOLERANCE = 2e-3  # a third of that of float16, whose rounding errors are twice as large
_ELEMENTWISE_TOLERANCE = 1e-3


def specs_with_cases() -> list[type[OpSpec[Any]]]:
    return [spec for spec in ops.specs() if "cases" in vars(spec)]


def check_op(spec: type[OpSpec[Any]], context: CheckContext) -> None:
    _check_cases(context, (case for case in spec.cases(context.data) if not _is_quantized(case)))
    if context.timed and (benchmark := spec.benchmark(context.data)):
        _race(context, benchmark)


def check_quantized(context: CheckContext) -> None:
    """Every op's cases that have quantized weights."""
    cases = [case for spec in specs_with_cases() for case in spec.cases(context.data)]
    _check_cases(context, filter(_is_quantized, cases))

    kinds = [kind for kind in ("int8", "int4", "fp8") if kind in context.plugin.detection.features]
    if context.timed and kinds:
        weight = context.data.quantized(kinds[0], 64, 4096, 2048)
        spec = LinearSpec(inputs=2048, outputs=4096)
        call = Call((context.data.random(1, 2048),))
        _race(context, Case("one row", spec, {"weight": weight, "bias": None}, [call]))


def _check_cases(context: CheckContext, cases: Iterable[Case]) -> None:
    for case in cases:
        if not context.backend.supports(case.spec, **case.weights):
            continue
        if made := context.make(case.name, case.spec, **case.weights):
            for call in case.calls:
                _check_call(context, case, call, *made)


def _check_call(context: CheckContext, case: Case, call: Call, op: Any, judge: Any) -> None:
    tolerance = max(context.tolerance, getattr(op, "tolerance", 0.0))
    narrow_weight = _is_quantized(case) or context.target.dtype.itemsize == 2
    if case.multiplies and narrow_weight and context.backend.capabilities.narrow_products:
        tolerance = max(tolerance, _NARROW_TOLERANCE)
    if call.elementwise:
        tolerance = max(tolerance, _ELEMENTWISE_TOLERANCE)

    expected = as_tuple(call.through(judge)(*call.inputs))
    results = context.run(call.through(op), *call.inputs, strided=call.strided)
    for got, right in zip(results, expected, strict=True):
        context.compare(got, right, tolerance=tolerance, floor=0 if call.elementwise else None)


def _race(context: CheckContext, case: Case) -> None:
    [call] = case.calls
    context.race(
        lambda backend: call.through(backend.make(case.spec, **case.weights)), *call.inputs
    )


def _is_quantized(case: Case) -> bool:
    return any(isinstance(weight, Quantized) for weight in case.weights.values())
