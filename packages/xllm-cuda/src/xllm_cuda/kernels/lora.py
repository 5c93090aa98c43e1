"""LoRA as two products, shrink and expand, with a program for each tile and adapter.

A program whose adapter has no row in its tile ends at once, so rows may come in any order.
"""

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import Target, ceil_div
from xllm.backend.ops.lora import LoraSpec
from xllm_cuda.kernels import MIN_DOT_SIZE, Varying, kernel

_ROWS = MIN_DOT_SIZE
_COMPONENTS = MIN_DOT_SIZE
_CHANNELS = 128


@kernel
def _shrink(
    shrunk: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    slots: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    row_count: Varying,
    inputs: tl.tensor,
    most_rank: tl.tensor,
    LOOKS_UP: tl.constexpr,
    ROWS: tl.constexpr,
    COMPONENTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    first_component = tl.program_id(1) * COMPONENTS
    index = tl.program_id(2).to(tl.int64)
    is_own = tl.load(slots + rows, rows < row_count, other=0) == index + 1
    if (tl.sum(is_own.to(tl.int32), 0) == 0) | (first_component >= tl.load(ranks + index)):
        return

    components = first_component + tl.arange(0, COMPONENTS)
    own_a = a + (index * most_rank + components[None, :]) * inputs
    if LOOKS_UP:
        tokens = tl.load(x + rows, is_own, other=0)
        total = tl.load(own_a + tokens[:, None]).to(tl.float32)
    else:
        total = tl.zeros((ROWS, COMPONENTS), tl.float32)
        for start in range(0, inputs, CHANNELS):
            channels = start + tl.arange(0, CHANNELS)
            inside = channels < inputs
            wanted = is_own[:, None] & inside[None, :]
            values = tl.load(x + rows[:, None] * x_stride + channels[None, :], wanted, other=0)
            weights = tl.load(own_a + channels[:, None], inside[:, None], other=0)
            total = tl.dot(values, weights, total, input_precision="ieee")
    tl.store(shrunk + rows[:, None] * most_rank + components[None, :], total, is_own[:, None])


@kernel
def _expand(
    out: tl.tensor,
    out_stride: tl.tensor,
    shrunk: tl.tensor,
    slots: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    row_count: Varying,
    outputs: tl.tensor,
    most_rank: tl.tensor,
    ROWS: tl.constexpr,
    COMPONENTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    index = tl.program_id(2).to(tl.int64)
    rank = tl.load(ranks + index)
    is_own = tl.load(slots + rows, rows < row_count, other=0) == index + 1
    if (tl.sum(is_own.to(tl.int32), 0) == 0) | (rank == 0):
        return

    inside = columns[None, :] < outputs
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, rank, COMPONENTS):
        components = start + tl.arange(0, COMPONENTS)
        own_shrunk = shrunk + rows[:, None] * most_rank + components[None, :]
        values = tl.load(own_shrunk, is_own[:, None], other=0)
        own_b = b + (index * most_rank + components[:, None]) * outputs + columns[None, :]
        total = tl.dot(values, tl.load(own_b, inside, other=0), total, input_precision="ieee")

    target = out + rows[:, None] * out_stride + columns[None, :]
    wanted = is_own[:, None] & inside
    tl.store(target, tl.load(target, wanted).to(tl.float32) + total, wanted)


class SlottedLora:
    """CUDA's `Lora`. Slot `s` is entry `s - 1` of each stack, padded with zeros."""

    def __init__(self, target: Target, spec: LoraSpec) -> None:
        self._spec = spec
        self._most_rank = ceil_div(spec.rank, _COMPONENTS) * _COMPONENTS
        self._ranks = torch.zeros(spec.slots, dtype=torch.int32, device=target.device)
        self._a, self._b = (
            self._ranks.new_zeros(spec.slots, self._most_rank, width, dtype=target.dtype)
            for width in (spec.inputs, spec.outputs)
        )

    def install(self, slot: int, a: Tensor, b: Tensor) -> None:
        rank = len(a)
        self._ranks[slot - 1] = rank
        for stack, matrix in (self._a, a), (self._b, b):
            stack[slot - 1, :rank] = matrix
            stack[slot - 1, rank:] = 0

    def __call__(self, base: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        spec = self._spec
        rows = len(base)
        tiles = ceil_div(rows, _ROWS)
        shrunk = base.new_empty(rows, self._most_rank)
        shared = {
            "shrunk": shrunk,
            "slots": slots,
            "ranks": self._ranks,
            "row_count": rows,
            "most_rank": self._most_rank,
            "ROWS": _ROWS,
            "COMPONENTS": _COMPONENTS,
            "CHANNELS": _CHANNELS,
        }
        _shrink[tiles, self._most_rank // _COMPONENTS, spec.slots](
            x=x,
            x_stride=x.stride(0),
            a=self._a,
            inputs=spec.inputs,
            LOOKS_UP=spec.looks_up,
            **shared,
        )
        _expand[tiles, ceil_div(spec.outputs, _CHANNELS), spec.slots](
            out=base, out_stride=base.stride(0), b=self._b, outputs=spec.outputs, **shared
        )
        return base
