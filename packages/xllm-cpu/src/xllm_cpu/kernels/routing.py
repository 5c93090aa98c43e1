"""Routing to experts."""

import math
from typing import Any

import torch
from torch import Tensor

from xllm.backend import RouterSpec
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, splat, store_part
from xllm_cpu.launcher import ALL_ROWS, Launcher
from xllm_cpu.machine import WIDTH


@function
def _first_best(values: Pointer, count: int) -> int:
    best = 0
    for i in range(1, count):
        best = i if values[i] > values[best] else best
    return best


@function
def _drop_groups(
    merits: Pointer, totals: Pointer, groups: int, size: int, judges: int, kept: int
) -> None:
    """Rule out the experts of all but the `kept` best groups, each judged by its one or two best."""
    for group in range(groups):
        first = second = -math.inf
        for i in range(group * size, (group + 1) * size):
            first, second = max(first, merits[i]), max(second, min(first, merits[i]))
        totals[group] = -(first + second if judges == 2 else first)
    for _ in range(groups - kept):
        worst = _first_best(totals, groups)
        totals[worst] = -math.inf
        for i in range(worst * size, (worst + 1) * size):
            merits[i] = -math.inf


def _choose(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    choices, weights, logits, bias, scratch, experts, chosen, softmax, normalize, scale = arguments[
        0
    ][:10]
    groups, judges, kept, first_held, held = arguments[0][10:]
    scores, merits = at(scratch, thread), at(scratch, thread) + experts
    for row in range(start, stop):
        values, total = at(logits, row), 0.0
        peak = values[_first_best(values, experts)]
        for i in range(experts):
            scores[i] = (
                math.exp(values[i] - peak) if softmax else 1.0 / (1.0 + math.exp(-values[i]))
            )
            total += scores[i]
        for i in range(experts):
            scores[i] /= total if softmax else 1.0
            merits[i] = scores[i] + bias[i]
        _drop_groups(merits, merits + experts, groups, experts // groups, judges, kept)
        total = 1e-20
        for k in range(chosen):
            best = _first_best(merits, experts)
            at(choices, row)[k], merits[best] = best, -math.inf
            total += scores[best]
        for k in range(chosen):
            expert = at(choices, row)[k]
            at(choices, row)[k] = own = (
                expert - first_held
            ) % experts  # the experts on this device come first
            at(weights, row)[k] = (
                scores[expert] * (scale / total if normalize else scale) if own < held else 0.0
            )


def _sort(arguments: Any, start: int, rows: int, column: int, thread: int) -> None:
    """A counting sort, which turns each choice of an expert into a place among the sorted rows."""
    choices, counts, ends, experts, chosen = arguments[0]
    for i in range(experts):
        counts[i] = 0
    for i in range(rows * chosen):
        counts[choices[i]] += 1
    for i in range(experts):
        ends[i] = ends[i - 1] + counts[i - 1] if i else 0
    for i in range(rows * chosen):
        expert = choices[i]
        choices[i] = ends[expert]
        ends[expert] += 1


def _spread(arguments: Any, start: int, stop: int, k: int, thread: int) -> None:
    out, x, places, width = arguments[0]
    for row in range(start, stop):
        for i in range(0, width, WIDTH):
            store_part(
                at(out, at(places, row)[k]) + i, load_part(at(x, row) + i, width - i), width - i
            )


def _combine(arguments: Any, start: int, stop: int, column: int, thread: int) -> None:
    out, y, places, weights, chosen, width = arguments[0]
    for row in range(start, stop):
        for i in range(0, width, WIDTH):
            total = splat(0.0)
            for k in range(chosen):
                if at(weights, row)[k] != 0:
                    total = fma(
                        load_part(at(y, at(places, row)[k]) + i, width - i),
                        at(weights, row)[k],
                        total,
                    )
            store_part(at(out, row) + i, total, width - i)


class Routes:
    def __init__(self, launch: Launcher, spec: RouterSpec, bias: Tensor) -> None:
        self._launch, self._spec, self._bias = launch, spec, bias.clone()
        self._scratch = torch.empty(launch.threads, 3 * spec.experts + WIDTH, dtype=torch.float32)
        self._counts, self._ends = torch.zeros(2, spec.experts, dtype=torch.int32)

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        spec, (rows, width) = self._spec, x.shape
        places, weights = (
            torch.empty(rows, spec.chosen, dtype=dtype) for dtype in (torch.int32, torch.float32)
        )
        data = places, weights, logits, self._bias, self._scratch, spec.experts, spec.chosen
        scoring = spec.scoring == "softmax", spec.normalize, float(spec.scale)
        held, groups = (
            spec.held or range(spec.experts),
            (spec.groups, spec.group_judges, spec.chosen_groups),
        )
        self._launch(
            _choose, *data, *scoring, *groups, held.start, len(held), rows=rows, rows_per_task=4
        )
        self._launch(
            _sort,
            places,
            self._counts,
            self._ends,
            spec.experts,
            spec.chosen,
            rows=rows,
            rows_per_task=ALL_ROWS,
        )
        out = torch.empty(rows * spec.chosen, width, dtype=torch.float32)
        self._launch(
            _spread, out, x, places, width, rows=rows, rows_per_task=16, columns=spec.chosen
        )
        return out, self._counts[: len(held)], (places, weights)

    def combine(self, y: Tensor, routes: tuple[Tensor, Tensor]) -> Tensor:
        out = torch.empty(len(routes[0]), y.shape[1], dtype=torch.float32)
        self._launch(
            _combine, out, y, *routes, self._spec.chosen, y.shape[1], rows=len(out), rows_per_task=4
        )
        return out
