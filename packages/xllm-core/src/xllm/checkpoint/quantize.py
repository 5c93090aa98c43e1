"""Make, cut and join quantized matrices."""

import math
from collections.abc import Callable
from functools import cache
from typing import overload

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import Code, Quantized
from xllm.backend.ops.quantize import Quantizer, QuantizerSpec, TorchQuantizer
from xllm.backend.quantized import BLOCK, BLOCK_FORMATS
from xllm.console import log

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
    return matrix.with_fields({name: change(rows) for name, rows in matrix.by_output.items()})


def widened(matrix: Matrix) -> Tensor:
    return matrix.widened() if isinstance(matrix, Quantized) else matrix


@cache
def warn_of_widening(reason: str) -> None:
    """Once for each reason."""
    log.warning("some weights are widened to floats, and take more memory", reason=reason)


def columns(matrix: Quantized, kept: slice) -> Matrix:
    """Some of its columns. Groups shrink until the cut falls between two."""
    inputs = matrix.shape[-1]
    start, stop, _ = kept.indices(inputs)
    if stop - start == inputs:
        return matrix
    cuts_a_block = matrix.kind in BLOCK_FORMATS and (start % BLOCK or stop % BLOCK)
    if matrix.order is not None or cuts_a_block:  # no cut keeps shuffled groups whole
        warn_of_widening("the ranks cut through their groups")
        return matrix.widened()[..., kept]

    group = stop - start if matrix.group >= inputs else math.gcd(matrix.group, start)
    return _taken(
        matrix,
        torch.arange(start, stop, group),
        group,
        lambda rows, span: rows[..., start // span : stop // span],
    )


def column_runs(matrix: Matrix, order: Tensor) -> Matrix:
    """With its columns cut into equal runs, and those in this order."""
    run = matrix.shape[-1] // len(order)

    def reordered(rows: Tensor, span: int = 1) -> Tensor:
        return torch.unflatten(rows, -1, (len(order), -1))[..., order, :].flatten(-2)

    if order.equal(torch.arange(len(order))):
        return matrix
    if isinstance(matrix, Tensor) or run % BLOCK:
        return reordered(widened(matrix))
    group = math.gcd(matrix.group, run)
    return _taken(matrix, reordered(torch.arange(0, matrix.shape[-1], group)), group, reordered)


def _taken(
    matrix: Quantized, starts: Tensor, group: int, take: Callable[[Tensor, int], Tensor]
) -> Quantized:
    """The columns in groups from these starts. `take` gets them from entries that span so many."""
    fields = {
        name: rows[..., starts // matrix.group]
        if name in ("scales", "zeros", "minimums")
        else take(rows, matrix.shape[-1] // rows.shape[-1])
        for name, rows in matrix.by_output.items()
    }
    return evolve(matrix.with_fields(fields), group=group)


def joined(parts: list[Matrix]) -> Quantized | None:
    """Their rows one below the other, if all are quantized alike."""
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({_form(part) for part in quantized}) > 1:
        return None
    first = quantized[0]
    fields = [part.by_output for part in quantized]
    return first.with_fields(
        {name: torch.cat([each[name] for each in fields], -2) for name in first.by_output}
    )


def _form(matrix: Quantized) -> tuple[str, int, bytes | None]:
    order = None if matrix.order is None else matrix.order.numpy().tobytes()
    return matrix.kind, matrix.group, order
