"""Routing to experts in four launches: choose, count, copy the rows in order, and combine.

A *route* is a row and one of its experts. The sort is a counting sort, so it is stable.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import RouterSpec, ceil_div, power_above
from xllm_cuda.kernels import Varying, kernel

_LOWEST = tl.constexpr(-3e38)
_BLOCK = tl.constexpr(1024)


@kernel
def _best(merits: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """The first number with the highest merit."""
    return tl.min(tl.where(merits == tl.max(merits), numbers, numbers.shape[0]))


@kernel
def _within_best_groups(
    merits: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    JUDGES: tl.constexpr,
) -> tl.tensor:
    """Minus infinity for the experts of other groups. A group counts as its `JUDGES` best."""
    numbers = tl.arange(0, merits.shape[0])
    groups = numbers // (EXPERTS // GROUPS)
    group_merits = tl.full(merits.shape, -float("inf"), tl.float32)  # each expert has its group's
    for group in range(GROUPS):
        members = tl.where(groups == group, merits, -float("inf"))
        total = tl.full((), 0, tl.float32)
        for _ in range(JUDGES):
            total += tl.max(members)
            members = tl.where(numbers == _best(members, numbers), -float("inf"), members)
        group_merits = tl.where(groups == group, tl.maximum(total, _LOWEST), group_merits)

    kept = numbers < 0
    for _ in range(CHOSEN_GROUPS):
        best = _best(tl.where(kept, -float("inf"), group_merits), numbers)
        kept |= groups == best // (EXPERTS // GROUPS)
    return tl.where(kept, merits, -float("inf"))


@kernel
def _choose_experts(
    route_experts: tl.tensor,
    route_weights: tl.tensor,
    logits: tl.tensor,
    logit_stride: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    first_held: Varying,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    JUDGES: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
) -> None:
    """A program routes one row. Experts are renumbered so that this device's come first."""
    row = tl.program_id(0)
    numbers = tl.arange(0, BLOCK_EXPERTS)
    exists = numbers < EXPERTS
    scores = tl.load(logits + row * logit_stride + numbers, exists, -float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)

    # A padding row may hold NaN, and must still get experts that exist.
    merits = scores + tl.load(bias + numbers, exists, 0.0)
    merits = tl.where(exists, tl.where(merits > _LOWEST, merits, _LOWEST), -float("inf"))
    if GROUPS > 1:
        merits = _within_best_groups(merits, EXPERTS, GROUPS, CHOSEN_GROUPS, JUDGES)

    places = tl.arange(0, BLOCK_CHOSEN)
    chosen = tl.zeros_like(places)
    weights = tl.zeros((BLOCK_CHOSEN,), tl.float32)
    for place in range(CHOSEN):
        best = _best(merits, numbers)
        chosen = tl.where(places == place, best, chosen)
        weights = tl.where(places == place, tl.sum(tl.where(numbers == best, scores, 0.0)), weights)
        merits = tl.where(numbers == best, -float("inf"), merits)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20

    routes = row * CHOSEN + places
    tl.store(route_experts + routes, (chosen + EXPERTS - first_held) % EXPERTS, places < CHOSEN)
    tl.store(route_weights + routes, weights * scale, places < CHOSEN)


@kernel
def _count_routes(
    counts: tl.tensor, ranks: tl.tensor, route_experts: tl.tensor, route_count: Varying
) -> None:
    """A program counts one expert's routes, and gives each its rank among them."""
    expert = tl.program_id(0)
    count = tl.full((), 0, tl.int32)
    for start in range(0, route_count, _BLOCK):
        routes = start + tl.arange(0, _BLOCK)
        is_own = tl.load(route_experts + routes, routes < route_count, -1) == expert
        tl.store(ranks + routes, count + tl.cumsum(is_own.to(tl.int32), 0) - 1, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@kernel
def _copy_rows(
    sorted_rows: tl.tensor,
    indices: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    route_experts: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    held: Varying,
    CHOSEN: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """A program copies part of one route's row. A route to another device gets the index -1."""
    route = tl.program_id(0)
    expert = tl.load(route_experts + route)
    if expert >= held:
        tl.store(indices + route, -1)
        return
    numbers = tl.arange(0, BLOCK_EXPERTS)
    index = tl.sum(tl.load(counts + numbers, numbers < expert, 0)) + tl.load(ranks + route)
    tl.store(indices + route, index)

    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    values = tl.load(x + (route // CHOSEN).to(tl.int64) * x_stride + columns, columns < width)
    tl.store(sorted_rows + index.to(tl.int64) * width + columns, values, columns < width)


@kernel
def _combine_rows(
    out: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    width: tl.tensor,
    indices: tl.tensor,
    route_weights: tl.tensor,
    CHOSEN: tl.constexpr,
) -> None:
    """A program sums part of one row's results, the best expert's first."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((_BLOCK,), tl.float32)
    for place in tl.static_range(CHOSEN):
        index = tl.load(indices + row * CHOSEN + place).to(tl.int64)
        result = tl.load(y + index * y_stride + columns, (columns < width) & (index >= 0), 0.0)
        total += result.to(tl.float32) * tl.load(route_weights + row * CHOSEN + place)
    tl.store(out + row * width + columns, total, columns < width)


class Routes(NamedTuple):
    """`[rows, chosen]`: each route's index among the sorted rows, and its weight."""

    indices: Tensor
    weights: Tensor


class TopKRouter:
    """Top-k routing. No shape depends on data, so a graph can hold it."""

    def __init__(self, spec: RouterSpec, bias: Tensor) -> None:
        self._spec = spec
        self._bias = bias
        self._held = spec.held or range(spec.experts)
        self._block_experts = power_above(spec.experts, least=32)

    def dispatch(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Routes]:
        experts, weights = self._choose(logits)
        ranks = torch.empty_like(experts)
        counts = experts.new_empty(len(self._held))
        _count_routes[len(counts),](
            counts=counts, ranks=ranks, route_experts=experts, route_count=experts.numel()
        )

        width = x.shape[1]
        indices = torch.empty_like(experts)
        sorted_rows = x.new_empty(experts.numel(), width)
        _copy_rows[len(sorted_rows), ceil_div(width, _BLOCK.value)](
            sorted_rows=sorted_rows,
            indices=indices,
            x=x,
            x_stride=x.stride(0),
            width=width,
            route_experts=experts,
            ranks=ranks,
            counts=counts,
            held=len(counts),
            CHOSEN=self._spec.chosen,
            BLOCK_EXPERTS=self._block_experts,
        )
        return sorted_rows, counts, Routes(indices, weights)

    def combine(self, y: Tensor, routes: Routes) -> Tensor:
        width = y.shape[1]
        out = y.new_empty(len(routes.indices), width)
        _combine_rows[len(out), ceil_div(width, _BLOCK.value)](
            out=out,
            y=y,
            y_stride=y.stride(0),
            width=width,
            indices=routes.indices,
            route_weights=routes.weights,
            CHOSEN=self._spec.chosen,
        )
        return out

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        experts = logits.new_empty(len(logits), spec.chosen, dtype=torch.int32)
        weights = torch.empty_like(experts, dtype=torch.float32)
        _choose_experts[len(logits),](
            route_experts=experts,
            route_weights=weights,
            logits=logits,
            logit_stride=logits.stride(0),
            bias=self._bias,
            scale=float(spec.scale),
            first_held=self._held.start,
            EXPERTS=spec.experts,
            CHOSEN=spec.chosen,
            SOFTMAX=spec.scoring == "softmax",
            NORMALIZE=spec.normalize,
            GROUPS=spec.groups,
            CHOSEN_GROUPS=spec.chosen_groups,
            JUDGES=spec.group_judges,
            BLOCK_EXPERTS=self._block_experts,
            BLOCK_CHOSEN=power_above(spec.chosen, least=2),
            num_warps=1,  # so that its many reductions need no barrier
        )
        return experts, weights
