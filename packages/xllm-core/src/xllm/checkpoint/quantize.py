"""Make, cut and join quantized matrices."""

import math
from collections.abc import Callable
from typing import overload

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import Code, Quantized
from xllm.backend.ops.quantize import Quantizer, QuantizerSpec, TorchQuantizer

Matrix = Tensor | Quantized


def quantize(weight: Tensor, kind: Code) -> Quantized:
    """A matrix or a stack, by the reference's quantizer and without balancing."""
    ones = torch.ones(weight.shape[-1])
    return quantize_with(TorchQuantizer(QuantizerSpec(kind=kind)), weight, ones, ones)


def quantize_with(
    quantizer: Quantizer, weight: Tensor, multipliers: Tensor, importance: Tensor
) -> Quantized:
    """Call a quantizer on a matrix or a stack."""
    flat = quantizer(weight.flatten(end_dim=-2), multipliers, importance)
    return arranged(flat, lambda tensor: tensor.reshape(*weight.shape[:-1], -1))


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
