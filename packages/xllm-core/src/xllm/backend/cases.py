"""Conformance cases: how an op says what to try on a backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from attrs import evolve, frozen
from torch import Tensor

from xllm.backend.arithmetic import ceil_div
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.quantized import BLOCK, BLOCK_FORMATS, BlockCode, Code, Quantized

ROW_COUNTS = (1, 2, 3, 7, 33, 101)


@frozen
class Call:
    """One call of an op, whose results must be the reference's."""

    inputs: tuple[Any, ...]
    strided: bool = False
    """Whether rows are slices of wider ones, which is how models pass parts of a projection."""
    through: Callable[[Any], Callable[..., Any]] = lambda op: op
    """Picks what to call, if that is not the op itself."""
    elementwise: bool = False
    """Whether an error counts relative to its own value, however small, not to a typical one."""
    judge: Callable[..., Any] | None = None
    """Gives the right results on the host, where the whole reference would cost too much."""
    judged: Callable[[Tensor], Tensor] = lambda result: result
    """Picks the part of a result that `judge` gives, once it is on the host."""


class Case(NamedTuple):
    """One op to make, and the calls to try on it."""

    name: str
    spec: OpSpec[Any]
    weights: dict[str, Any]
    calls: Sequence[Call]
    multiplies: bool = False
    """Whether it is made of matrix products, which `Capabilities.narrow_products` may round."""


class CaseData:
    """Seeded random values on the host, which the backend's types hold exactly."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.host = evolve(target, device=torch.device("cpu"), activation_dtype=torch.float32)
        """Where the reference judges: with the same storage type, but float32 arithmetic."""
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Activations, in float32."""
        values = torch.randn(*shape, generator=self._generator) * scale
        return values.to(self.target.dtype).to(self.target.activation_dtype).float()

    def weight(self, *shape: int) -> Tensor:
        return self.random(*shape, scale=shape[-1] ** -0.5).to(self.target.dtype)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, dtype=torch.int32)

    def quantized(self, kind: Code, group: int, *shape: int, shuffled: bool = False) -> Quantized:
        inputs = shape[-1]
        groups = (*shape[:-1], ceil_div(inputs, group))
        if kind == "fp8":
            codes = (self.random(*shape) ** 3).to(torch.float8_e4m3fn)
            zeros = torch.zeros(groups, dtype=torch.uint8)
            scales = self.random(*groups) / 4
        elif kind == "mxfp4":
            codes = self.integers(16, *shape).to(torch.uint8)
            zeros = torch.zeros(groups, dtype=torch.uint8)
            scales = 0.5 ** (self.integers(4, *groups) + 2)
        else:
            levels = 16 if kind == "int4" else 256
            codes = self.integers(levels, *shape).to(torch.uint8)
            zeros = self.integers(levels, *groups).to(torch.uint8)
            scales = self.random(*groups) / levels

        order = torch.randperm(inputs, generator=self._generator).int() if shuffled else None
        return Quantized(
            kind=kind, codes=codes, scales=scales, zeros=zeros, group=group, order=order
        )

    def blocks(self, kind: BlockCode, group: int, *shape: int) -> Quantized:
        """In one of GGUF's formats. One without sub-blocks has groups of its own."""
        form = BLOCK_FORMATS[kind]
        group = group if form.sub_block else BLOCK
        groups = (*shape[:-1], ceil_div(shape[-1], group))
        sub_levels = min(2**form.sub_scale_bits, 64 if form.has_minimums else 256)

        def halves(largest_factor: int) -> Tensor:
            return (self.random(*groups) / largest_factor).half().float()

        matrix = Quantized(
            kind=kind,
            codes=self.integers(2**form.bits, *shape).to(torch.uint8),
            scales=halves(2**form.bits * (sub_levels if form.sub_block else 1)),
            zeros=torch.full(groups, form.zero, dtype=torch.uint8),
            group=group,
        )
        if form.sub_block is None:
            return matrix

        sub_blocks = (*shape[:-1], shape[-1] // form.sub_block)
        matrix = evolve(matrix, sub_scales=self.integers(sub_levels, *sub_blocks).to(torch.int8))
        if not form.has_minimums:
            return matrix
        sub_minimums = self.integers(sub_levels, *sub_blocks).to(torch.uint8)
        return evolve(matrix, minimums=halves(sub_levels), sub_minimums=sub_minimums)

    def rows_for(self, weight: Tensor | Quantized, rows: int, scale: float = 1.0) -> Tensor:
        """Activations for a product. Beside quantized weights, rounding them to bytes is exact.

        They are then 8-bit integers times a power of two for each row, and each block of 32 spans
        the whole range, so the check is as strict on a backend that rounds them as on any other.
        """
        inputs = weight.shape[-1]
        if isinstance(weight, Tensor):
            return self.random(rows, inputs, scale=scale)

        integers = (self.random(rows, inputs) * 40).round().clamp(-127, 127)
        integers[:, 0::32] = 127
        integers[:, 1::32] = -127
        exponents = round(math.log2(scale / 40)) - self.integers(2, rows, 1)
        values = integers * 2.0**exponents
        return values if weight.order is None else values[:, weight.order.argsort()]
