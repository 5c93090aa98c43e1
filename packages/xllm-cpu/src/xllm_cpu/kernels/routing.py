"""Top-k routing to experts: choose, sort the rows by expert, and combine the results."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend import RouterSpec
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import fma, load_part, splat, store_part
from xllm_cpu.launcher import ALL_ROWS, Launcher, Task
from xllm_cpu.machine import WIDTH


class _Spec(NamedTuple):
    """A `RouterSpec` in numbers."""

    experts: int
    chosen: int
    softmax: int
    normalize: int
    scale: float
    groups: int
    chosen_groups: int
    group_judges: int
    first_held: int
    held: int


class Routes(NamedTuple):
    """Where each token's copies went, and what their results weigh. Both are `[rows, chosen]`."""

    destinations: Pointer
    """First the experts, and after the sort the rows among the sorted copies."""
    weights: Pointer


@function
def _argmax(values: Pointer, count: int) -> int:
    """The first of the largest."""
    best = 0
    for i in range(1, count):
        if values[i] > values[best]:
            best = i
    return best


@function
def _softmax(out: Pointer, logits: Pointer, count: int) -> None:
    peak = logits[_argmax(logits, count)]
    total = 0.0
    for i in range(count):
        out[i] = math.exp(logits[i] - peak)
        total += out[i]
    for i in range(count):
        out[i] /= total


@function
def _sigmoid(out: Pointer, logits: Pointer, count: int) -> None:
    for i in range(count):
        out[i] = 1.0 / (1.0 + math.exp(-logits[i]))


@function
def _drop_worst_groups(biased_scores: Pointer, scratch: Pointer, spec: _Spec) -> None:
    """Group-limited routing: rule out all but the best groups, judged by their best one or two."""
    size = spec.experts // spec.groups
    negated_scores = scratch
    for group in range(spec.groups):
        best = -math.inf
        second = -math.inf
        for i in range(group * size, (group + 1) * size):
            second = max(second, min(best, biased_scores[i]))
            best = max(best, biased_scores[i])
        negated_scores[group] = -(best + second if spec.group_judges == 2 else best)

    for _ in range(spec.groups - spec.chosen_groups):
        worst = _argmax(negated_scores, spec.groups)
        negated_scores[worst] = -math.inf
        for i in range(worst * size, (worst + 1) * size):
            biased_scores[i] = -math.inf


def _choose(
    task: Task, routes: Routes, logits: Pointer, bias: Pointer, scratch: Pointer, spec: _Spec
) -> None:
    scores = at(scratch, task.thread)
    biased_scores = scores + spec.experts

    for row in range(task.start, task.stop):
        if spec.softmax:
            _softmax(scores, at(logits, row), spec.experts)
        else:
            _sigmoid(scores, at(logits, row), spec.experts)
        for i in range(spec.experts):
            biased_scores[i] = scores[i] + bias[i]
        _drop_worst_groups(biased_scores, biased_scores + spec.experts, spec)

        choices = at(routes.destinations, row)
        total = 1e-20
        for k in range(spec.chosen):
            best = _argmax(biased_scores, spec.experts)
            choices[k] = best
            biased_scores[best] = -math.inf
            total += scores[best]

        factor = spec.scale / total if spec.normalize else spec.scale
        for k in range(spec.chosen):
            expert = choices[k]
            local = (expert - spec.first_held) % spec.experts  # this device's experts come first
            choices[k] = local
            at(routes.weights, row)[k] = scores[expert] * factor if local < spec.held else 0.0


def _sort(task: Task, choices: Pointer, counts: Pointer, next_rows: Pointer, spec: _Spec) -> None:
    """A counting sort, which turns each choice of an expert into a row among the sorted copies."""
    copies = task.stop * spec.chosen
    for expert in range(spec.experts):
        counts[expert] = 0
    for i in range(copies):
        counts[choices[i]] += 1

    first_row = 0
    for expert in range(spec.experts):
        next_rows[expert] = first_row
        first_row += counts[expert]

    for i in range(copies):
        expert = choices[i]
        choices[i] = next_rows[expert]
        next_rows[expert] += 1


def _scatter(
    task: Task, out: Pointer, x: Pointer, destinations: Pointer, chosen: int, width: int
) -> None:
    for row in range(task.start, task.stop):
        for k in range(chosen):
            target = at(out, at(destinations, row)[k])
            for i in range(0, width, WIDTH):
                count = width - i
                store_part(target + i, load_part(at(x, row) + i, count), count)


def _combine(task: Task, out: Pointer, y: Pointer, routes: Routes, chosen: int, width: int) -> None:
    for row in range(task.start, task.stop):
        sources = at(routes.destinations, row)
        weights = at(routes.weights, row)
        for i in range(0, width, WIDTH):
            count = width - i
            total = splat(0.0)
            for k in range(chosen):
                if weights[k] != 0:  # else the expert is on another device, and left no result
                    total = fma(load_part(at(y, sources[k]) + i, count), weights[k], total)
            store_part(at(out, row) + i, total, count)


class TopKRouter:
    """The router of one layer's experts."""

    def __init__(self, launch: Launcher, spec: RouterSpec, bias: Tensor) -> None:
        held = spec.held or range(spec.experts)
        self._launch = launch
        self._bias = bias.clone()
        self._spec = _Spec(
            experts=spec.experts,
            chosen=spec.chosen,
            softmax=spec.scoring == "softmax",
            normalize=spec.normalize,
            scale=float(spec.scale),
            groups=spec.groups,
            chosen_groups=spec.chosen_groups,
            group_judges=spec.group_judges,
            first_held=held.start,
            held=len(held),
        )

        # For each thread: the scores, the biased scores and the groups' scores.
        self._scratch = torch.empty(launch.threads, 3 * spec.experts + WIDTH, dtype=torch.float32)
        self._counts = torch.zeros(spec.experts, dtype=torch.int32)
        self._next_rows = torch.zeros(spec.experts, dtype=torch.int32)

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Routes]:
        launch = self._launch
        spec = self._spec
        rows, width = x.shape
        destinations = torch.empty(rows, spec.chosen, dtype=torch.int32)
        routes = Routes(destinations, torch.empty(rows, spec.chosen, dtype=torch.float32))

        launch(_choose, routes, logits, self._bias, self._scratch, spec, rows=rows, rows_per_task=4)
        launch(
            _sort,
            destinations,
            self._counts,
            self._next_rows,
            spec,
            rows=rows,
            rows_per_task=ALL_ROWS,
        )

        out = torch.empty(rows * spec.chosen, width, dtype=torch.float32)
        launch(_scatter, out, x, destinations, spec.chosen, width, rows=rows)
        return out, self._counts[: spec.held], routes

    def combine(self, y: Tensor, routes: Routes) -> Tensor:
        rows, chosen = routes.weights.shape
        width = y.shape[1]
        out = torch.empty(rows, width, dtype=torch.float32)
        self._launch(_combine, out, y, routes, chosen, width, rows=rows)
        return out
