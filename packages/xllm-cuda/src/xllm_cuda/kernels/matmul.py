"""The matmul of projections and of experts, for weights of every format, with split-K.

A program computes one tile of outputs by rows. The weights are the left operand, since only that
one may come from registers on Hopper, and a tile can then have as few as 16 rows.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from xllm.backend import Activation, Target, ceil_div, power_above
from xllm_cuda import packing
from xllm_cuda.gpu import Gpu
from xllm_cuda.kernels import Variants, Varying, kernel
from xllm_cuda.kernels.activation import ACTIVATION_CODES, gate
from xllm_cuda.kernels.dequantize import load_weights
from xllm_cuda.kernels.fp8 import TOLERANCES, split_into_fp8

_STEP_WORDS = tl.constexpr(packing.STEP_WORDS)
_NATIVE_FP8 = tl.constexpr(packing.NATIVE_FP8)
_ROW_TILES_TOGETHER = tl.constexpr(8)  # they share weights in the L2 cache

_FEW_ROWS = 48
_MAX_SPLITS = 8
_MIN_STEPS_PER_SPLIT = 4


@kernel
def _expert_tile(
    counts: tl.tensor,
    experts: tl.tensor,
    tile: tl.tensor,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:
    """Each expert's rows are cut into tiles. A tile's expert, first row, and its expert's end."""
    numbers = tl.arange(0, BLOCK_EXPERTS)
    row_counts = tl.load(counts + numbers, numbers < experts, 0)
    tile_counts = tl.cdiv(row_counts, BLOCK_ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))

    start = tl.sum(tl.where(is_earlier, row_counts, 0))
    own_tile = tile - tl.sum(tl.where(is_earlier, tile_counts, 0))
    end = start + tl.load(counts + expert, expert < experts, 0)
    return expert, start + own_tile * BLOCK_ROWS, end


@kernel
def _product(
    x_rows: tl.tensor,
    inputs: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    group_shift: tl.tensor,
    first_output: tl.tensor,
    n: tl.tensor,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """Outputs `n` of the matrix at `first_output` by some rows, over this program's split."""
    steps = tl.cdiv(inputs, STEP)
    group_count = ((steps * STEP - 1) >> group_shift) + 1
    groups += first_output * group_count + n
    if FORMAT is None or FORMAT == _NATIVE_FP8:
        values += (first_output + n[:, None]) * (steps * STEP) + tl.arange(0, STEP)[None, :]
    else:
        values += (first_output * steps + n) * _STEP_WORDS

    steps_per_split = tl.cdiv(steps, tl.num_programs(1))
    first_step = tl.program_id(1) * steps_per_split
    total = tl.zeros((n.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(first_step, tl.minimum(first_step + steps_per_split, steps)):
        start = step * STEP
        k = start + tl.arange(0, STEP)[:, None]
        block = tl.load(x_rows[None, :] + k, k < inputs, 0.0)
        if FORMAT is None:
            total = tl.dot(tl.load(values + start), block, total, input_precision="ieee")
        elif FORMAT == _NATIVE_FP8:  # its own sums are short of float32, so each step has new ones
            codes = tl.load(values + start)
            unscaled = tl.dot(codes, block)
            if TERMS == 2:
                remainders = tl.load(x_rows[None, :] + inputs + k, k < inputs, 0.0)
                unscaled = tl.dot(codes, remainders, unscaled)
            scales = tl.load(groups + (start >> group_shift) * outputs)
            total += unscaled * scales.to(tl.float32, bitcast=True)[:, None]
        else:
            weights = load_weights(values, groups, step, outputs, group_shift, FORMAT, block.dtype)
            total = tl.dot(weights, block, total, input_precision="ieee")
    return total


@kernel
def _sum_splits(total: tl.tensor, partials: tl.tensor, arrivals: tl.tensor) -> tl.tensor:
    """Split-K in one launch: the program that finishes a tile last adds its splits, in order.

    Returns the sum, and whether this program is that one.
    """
    OUTPUTS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    tile = tl.program_id(0)
    splits = tl.num_programs(1)
    partials += tile * splits * OUTPUTS * ROWS
    partials += tl.arange(0, OUTPUTS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    tl.store(partials + tl.program_id(1) * OUTPUTS * ROWS, total)

    tl.debug_barrier()  # every thread's store comes before the one thread's release
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        for split in range(splits):
            total += tl.load(partials + split * OUTPUTS * ROWS, cache_modifier=".cg")
    return total, is_last


@kernel
def _store_result(
    out: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
) -> None:
    columns = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + rows[:, None] * width + columns, result, mask[:, None] & (columns < width))


@kernel
def _matmul(
    out: tl.tensor,
    width: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor,
    row_count: Varying,
    inputs: tl.tensor,
    counts: Varying,
    experts: Varying,
    values: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    group_shift: Varying,
    row_scales: tl.tensor,
    bias: tl.tensor,
    activation: Varying,
    partials: tl.tensor,
    arrivals: tl.tensor,
    FORMAT: tl.constexpr,
    STEP: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    """`packing.Packed` describes the weight, whose `outputs` are padded. `out` has `width`.

    With `experts`, the rows of `x` are sorted by expert, and `counts` says how many each has.
    """
    output_tiles = outputs // BLOCK_OUTPUTS
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // output_tiles,
        tl.program_id(0) % output_tiles,
        tl.num_programs(0) // output_tiles,
        output_tiles,
        _ROW_TILES_TOGETHER,
    )
    expert = tl.full((), 0, tl.int32)
    first_row = row_tile * BLOCK_ROWS
    end_row = row_count
    if experts > 0:
        expert, first_row, end_row = _expert_tile(
            counts, experts, row_tile, BLOCK_EXPERTS, BLOCK_ROWS
        )
    if first_row >= end_row:
        return

    # Rows past the end repeat the last, so that the loop needs no mask for them.
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    row_mask = rows < end_row
    rows = tl.minimum(rows, end_row - 1).to(tl.int64)

    first_output = expert.to(tl.int64) * outputs
    n = output_tile * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    total = _product(
        x + rows * x_stride,
        inputs,
        values,
        outputs,
        groups,
        group_shift,
        first_output,
        n,
        FORMAT,
        STEP,
        TERMS,
    )
    if tl.num_programs(1) > 1:
        total, is_last = _sum_splits(total, partials, arrivals)
        if not is_last:
            return

    if FORMAT == _NATIVE_FP8:
        total *= tl.load(x_scales + TERMS * rows)[None, :]
    total *= tl.load(row_scales + first_output + n)[:, None]
    result = tl.trans(total + tl.load(bias + first_output + n)[:, None])
    if activation:
        gates, ups = result.reshape(BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2).split()
        _store_result(out, gate(gates, ups, activation), rows, row_mask, output_tile, width)
    else:
        _store_result(out, result, rows, row_mask, output_tile, width)


class _Tile(NamedTuple):
    """A program's share of the result, and the means that it has."""

    rows: int
    outputs: int
    warps: int
    stages: int


def _tiles(dtype: torch.dtype, invariant: bool) -> tuple[_Tile, _Tile]:
    """For few rows and for many. With one for both, a row's bits do not depend on the others."""
    if dtype == torch.float32:  # no tensor cores, so nothing is gained by a large one
        only = _Tile(rows=16, outputs=32, warps=4, stages=2)
        return only, only
    small = _Tile(rows=16, outputs=64, warps=4, stages=4)
    large = _Tile(rows=128, outputs=128, warps=8, stages=3)
    return large if invariant else small, large


class Matmul:
    """A product with a packed weight: one matrix, or one for each expert. Then any activation."""

    def __init__(
        self,
        gpu: Gpu,
        target: Target,
        weight: packing.Packed,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        fp8_terms: int = 2,
    ) -> None:
        self.weight = weight
        self.dtype = target.activation_dtype
        self._terms = fp8_terms if weight.format == packing.NATIVE_FP8 else 0
        self.tolerance = TOLERANCES.get(self._terms, 0.0)
        self._gpu = gpu
        self._invariant = target.batch_invariant
        self._activation = ACTIVATION_CODES[activation]
        self._width = weight.outputs // 2 if activation else weight.outputs
        self._small, self._large = _tiles(self.dtype, self._invariant)
        self._arrivals = weight.groups.new_zeros(gpu.full_grid)

        self._bias = torch.zeros_like(weight.row_scales)
        if bias is not None:
            rows = packing.arrange_rows(bias[..., None], gated=activation is not None)
            self._bias.copy_(rows[..., 0])

        constants = {
            "FORMAT": weight.format,
            "STEP": weight.step,
            "TERMS": self._terms,
            "BLOCK_EXPERTS": power_above(len(weight.values), least=512),
        }
        tilings = {
            tile: {
                **constants,
                "BLOCK_ROWS": tile.rows,
                "BLOCK_OUTPUTS": tile.outputs,
                "num_warps": tile.warps,
                "num_stages": tile.stages,
            }
            for tile in (self._small, self._large)
        }
        self._variants = Variants(_matmul, tilings)

    def __call__(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        """`counts` is the rows of each expert, and stays on the device."""
        weight = self.weight
        matrices, outputs = weight.row_scales.shape
        rows = len(x)
        if weight.columns is not None:
            x = x.index_select(1, weight.columns)
        x_scales = weight.row_scales  # a stand-in, which is not read
        if self._terms:
            x, x_scales = split_into_fp8(x, self._terms)

        tile = self._small if rows <= _FEW_ROWS * matrices else self._large
        row_tiles = ceil_div(rows, tile.rows) + min(matrices, rows) - 1  # experts' last are partial
        programs = row_tiles * outputs // tile.outputs
        splits = self._splits(programs, x.shape[-1])
        partial_size = programs * splits * tile.rows * tile.outputs if splits > 1 else 1

        out = x.new_empty(rows, self._width, dtype=self.dtype)
        self._variants.launch(
            tile,
            (programs, splits),
            out=out,
            width=self._width,
            x=x,
            x_stride=x.stride(0),
            x_scales=x_scales,
            row_count=rows,
            inputs=x.shape[-1],
            counts=self._arrivals if counts is None else counts,
            experts=0 if counts is None else matrices,
            values=weight.values,
            outputs=outputs,
            groups=weight.groups,
            group_shift=weight.group_shift,
            row_scales=weight.row_scales,
            bias=self._bias,
            activation=self._activation,
            partials=x.new_empty(partial_size, dtype=torch.float32),
            arrivals=self._arrivals,
        )
        return out

    def _splits(self, programs: int, inputs: int) -> int:
        """Split-K gives a small product enough programs, but changes the order of its sums."""
        if self._invariant:
            return 1
        most = min(inputs // (_MIN_STEPS_PER_SPLIT * self.weight.step), _MAX_SPLITS)
        return max(min(self._gpu.full_grid // programs, most), 1)
