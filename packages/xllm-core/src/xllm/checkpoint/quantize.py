"""Make, cut and join quantized matrices."""

import math
from collections.abc import Callable
from typing import overload

import torch
from attrs import evolve
from torch import Tensor
from torch.nn import functional

from xllm.backend import Code, Quantized, ceil_div

Matrix = Tensor | Quantized

_GROUP_SIZES = {"int8": 64, "int4": 32}
# The shares of a group's range to try. With only 16 levels, clipping pays.
_RANGE_SHARES = {"int8": (1.0,), "int4": (1.0, 0.94, 0.88)}
_VALUES_AT_ONCE = 1 << 18  # so that the passes stay in the cache
_SCALE_MASK = -256  # keeps 16 significant bits of a float32, which suffice


def quantize(weight: Tensor, kind: Code) -> Quantized:
    """Rounds to the nearest of evenly spaced levels, which span each group and include 0."""
    inputs = weight.shape[-1]
    group = _GROUP_SIZES[kind]
    groups = ceil_div(inputs, group)
    padding = groups * group - inputs
    rows = weight.reshape(-1, inputs)

    codes = torch.empty(len(rows), groups, group, dtype=torch.uint8)
    scales = torch.empty(len(rows), groups, 1)
    zeros = torch.empty(len(rows), groups, 1, dtype=torch.uint8)
    rows_at_once = max(_VALUES_AT_ONCE // inputs, 1)
    for first in range(0, len(rows), rows_at_once):
        part = slice(first, first + rows_at_once)
        values = rows[part].float()
        if padding:
            values = functional.pad(values, (0, padding))
        codes[part], scales[part], zeros[part] = _fit(values.view(-1, groups, group), kind)

    flat = Quantized(
        kind=kind,
        codes=codes.flatten(1)[:, :inputs],
        scales=scales[..., 0],
        zeros=zeros[..., 0],
        group=group,
    )
    return arranged(flat, lambda tensor: tensor.reshape(*weight.shape[:-1], -1))


def _fit(values: Tensor, kind: Code) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zeros of groups that lie along the last axis."""
    top_code = 15 if kind == "int4" else 255
    low = values.amin(-1, keepdim=True).clamp_(max=0)
    high = values.amax(-1, keepdim=True).clamp_(min=0)
    step = ((high - low) / top_code).clamp_(min=1e-30)
    zeros = (-low / step).round_()

    def codes_for(scales: Tensor) -> Tensor:
        return torch.addcmul(zeros, values, scales.reciprocal()).round_().clamp_(0, top_code)

    def squared_error(scales: Tensor) -> Tensor:
        return (codes_for(scales).sub_(zeros).mul_(scales) - values).square_().sum(-1)

    candidates = [
        ((step * share).view(torch.int32) & _SCALE_MASK).view(torch.float32)
        for share in _RANGE_SHARES[kind]
    ]
    best = candidates[0]
    if len(candidates) > 1:
        errors = torch.stack([squared_error(scales) for scales in candidates], -1)
        best = torch.cat(candidates, -1).gather(-1, errors.argmin(-1, keepdim=True))
    return codes_for(best).short(), best, zeros


@overload
def arranged(matrix: Quantized, change: Callable[[Tensor], Tensor]) -> Quantized: ...
@overload
def arranged(matrix: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor: ...
def arranged(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """`change` may pick and arrange rows, but must leave the last axis alone."""
    if isinstance(matrix, Tensor):
        return change(matrix)
    return evolve(
        matrix, codes=change(matrix.codes), scales=change(matrix.scales), zeros=change(matrix.zeros)
    )


def widened(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Quantized) else matrix


def columns(matrix: Quantized, kept: slice) -> Matrix:
    """Some of its columns. Groups shrink until the cut falls between two."""
    inputs = matrix.shape[-1]
    start, stop, _ = kept.indices(inputs)
    if stop - start == inputs:
        return matrix
    if matrix.order is not None:  # no cut keeps such groups whole
        return matrix.widened()[..., kept]

    group = stop - start if matrix.group >= inputs else math.gcd(matrix.group, start)
    source_groups = torch.arange(start, stop, group) // matrix.group
    return evolve(
        matrix,
        codes=matrix.codes[..., kept],
        scales=matrix.scales[..., source_groups],
        zeros=matrix.zeros[..., source_groups],
        group=group,
    )


def joined(parts: list[Matrix]) -> Quantized | None:
    """Their rows one below the other, if all are quantized alike."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({_form(part) for part in quantized}) > 1:
        return None
    return evolve(
        quantized[0],
        codes=torch.cat([part.codes for part in quantized], -2),
        scales=torch.cat([part.scales for part in quantized], -2),
        zeros=torch.cat([part.zeros for part in quantized], -2),
    )


def _form(matrix: Quantized) -> tuple[Code, int, bytes | None]:
    order = None if matrix.order is None else matrix.order.numpy().tobytes()
    return matrix.kind, matrix.group, order
