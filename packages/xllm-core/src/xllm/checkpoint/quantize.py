"""Make, cut and join quantized matrices."""

import math
from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve
from torch import Tensor
from torch.nn import functional

from xllm.backend import Code, Quantized

Matrix = Tensor | Quantized

_GROUPS = {"int8": 64, "int4": 32}
_RANGES = {
    "int8": (1.0,),
    "int4": (1.0, 0.94, 0.88),
}  # shares of a group's range to try; with 16 levels, clipping pays
_VALUES_AT_ONCE = 1 << 18  # so that the passes stay in the cache


def quantize(weight: Tensor, kind: Code) -> Quantized:
    """Each weight goes to the nearest of evenly spaced levels, which span its group and include 0."""
    inputs, group = weight.shape[-1], _GROUPS[kind]
    rows, groups = weight.reshape(-1, inputs), -(-inputs // group)
    codes = torch.empty(len(rows), groups, group, dtype=torch.uint8)
    scales, zeros = (
        torch.empty(len(rows), groups, 1),
        torch.empty(len(rows), groups, 1, dtype=torch.uint8),
    )
    for first in range(0, len(rows), step := max(_VALUES_AT_ONCE // inputs, 1)):
        part = slice(first, first + step)
        values = rows[part].float()
        values = functional.pad(values, (0, -inputs % group)) if inputs % group else values
        codes[part], scales[part], zeros[part] = _fit(values.view(-1, groups, group), kind)
    whole = Quantized(
        kind=kind,
        codes=codes.flatten(1)[:, :inputs],
        scales=scales[..., 0],
        zeros=zeros[..., 0],
        group=group,
    )
    return by_rows(whole, lambda x: x.reshape(*weight.shape[:-1], -1))


def _fit(values: Tensor, kind: Code) -> tuple[Tensor, Tensor, Tensor]:
    top = 15 if kind == "int4" else 255
    low, high = (
        values.amin(-1, keepdim=True).clamp_(max=0),
        values.amax(-1, keepdim=True).clamp_(min=0),
    )
    step = ((high - low) / top).clamp_(min=1e-30)
    zeros = (-low / step).round_()

    def coded(scales: Tensor) -> Tensor:
        return torch.addcmul(zeros, values, scales.reciprocal()).round_().clamp_(0, top)

    tried = [
        ((step * share).view(torch.int32) & -256).view(torch.float32) for share in _RANGES[kind]
    ]  # 16 bits suffice
    if len(tried) > 1:
        errors = torch.stack(
            [
                (coded(scales).sub_(zeros).mul_(scales) - values).square_().sum(-1)
                for scales in tried
            ],
            -1,
        )
        tried = [torch.cat(tried, -1).gather(-1, errors.argmin(-1, keepdim=True))]
    return coded(tried[0]).short(), tried[0], zeros


def by_rows(matrix: Quantized, change: Callable[[Tensor], Tensor]) -> Quantized:
    """`change` may pick and arrange rows, but must leave the last axis alone."""
    return evolve(
        matrix, codes=change(matrix.codes), scales=change(matrix.scales), zeros=change(matrix.zeros)
    )


def arranged(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    return by_rows(matrix, change) if isinstance(matrix, Quantized) else change(matrix)


def widened(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Quantized) else matrix


def columns(matrix: Quantized, kept: slice) -> Matrix:
    """Groups shrink until the cut falls between two. Inputs that are out of order have no such cut."""
    start, stop, _ = kept.indices(inputs := matrix.shape[-1])
    if stop - start == inputs:
        return matrix
    if matrix.order is not None:
        return matrix.widened()[..., kept]
    group = stop - start if matrix.group >= inputs else math.gcd(matrix.group, start)
    sources = torch.arange(start, stop, group) // matrix.group
    scales, zeros = matrix.scales[..., sources], matrix.zeros[..., sources]
    return evolve(matrix, codes=matrix.codes[..., kept], scales=scales, zeros=zeros, group=group)


def joined(parts: list[Matrix]) -> Quantized | None:
    """Their rows one below the other, if all are quantized alike."""
    alike = [part for part in parts if isinstance(part, Quantized)]
    forms = {
        (part.kind, part.group, None if part.order is None else part.order.numpy().tobytes())
        for part in alike
    }
    if len(alike) < len(parts) or len(forms) > 1:
        return None
    fields: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in alike], -2)
        for name in ("codes", "scales", "zeros")
    }
    return evolve(alike[0], **fields)
