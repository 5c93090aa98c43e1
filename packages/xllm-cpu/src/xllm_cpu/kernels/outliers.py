"""Outlier channels: the inputs of a projection that bypass the integer tile.

Rounding costs every value of a group about the same absolute error. That harms a product only if a
channel is far larger than its group on one side and far smaller on the other: a huge activation
coarsens its neighbours, and its own weights are too small to drown the damage. So whatever the
activations, the weights alone tell which channels can do harm: those whose weights are only a few
steps of their group's scale. A huge column of weights makes all its neighbours such channels.

They are found while packing, zeroed before the activations are rounded, and multiplied in float32.
This is the mixed-precision decomposition of LLM.int8(), with the channels chosen by the weights.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend import Quantized
from xllm_cpu.jit.compiler import ceil_div, function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at
from xllm_cpu.jit.vectors import (
    fma,
    load,
    load_part,
    maximum,
    splat,
    store,
    store_part,
    sum_of,
    where_at_least,
)
from xllm_cpu.kernels.heads import Heads, by_heads, head_at, head_count
from xllm_cpu.kernels.rounding import LEAST_SCALE, scale_of_group
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

CENSUS_ROWS = 64
"""Small weights are counted for each channel in blocks of this many outputs."""

# A 16-bit weight is small below this many steps. A usual one has 2,000, and 1 in 600 is small.
_SMALL_STEPS = 4.0
# With this share of small weights, a product errs about as much as its rounding to bfloat16.
_MOST_SMALL = 1 / 160
_OUTPUTS_PER_TASK = 1024
_ONE_EXPERT = torch.zeros(1, dtype=torch.int32)  # counts that are never read


@function
def count_small_weights(
    census: Pointer, weights: Pointer, rounded: Pointer, inputs: int, group_size: int
) -> None:
    """Add 1 to the census for each small one of an output's weights, given also as rounded."""
    for group in range(ceil_div(inputs, group_size)):
        scale = scale_of_group(rounded, group, group_size)
        if scale <= LEAST_SCALE:  # a group of zeros, which rounding cannot harm
            continue
        first = group * group_size
        end = min(first + group_size, inputs)

        large = splat(0.0)
        for i in range(first, end, WIDTH):
            weight = load_part(weights + i, end - i)
            is_large = where_at_least(maximum(weight, 0.0 - weight), _SMALL_STEPS * scale, 1.0, 0.0)
            store(census + i, load(census + i) + (1.0 - is_large))
            large = large + is_large

        if 2 * sum_of(large) < end - first:  # one huge weight can ruin this output alone
            for i in range(first, end):
                census[i] = math.inf


def find_outliers(census: Tensor, weight: Tensor | Quantized) -> Tensor:
    """The mask `[matrices, inputs]` of outlier channels, from `[matrices, blocks, inputs]`."""
    outputs, inputs = weight.shape[-2:]
    totals = census.sum(1)
    if isinstance(weight, Quantized):
        # Its codes are exact, and "small" means zero. Any other code drowns the rounding.
        return totals >= 0.99 * outputs

    beyond_chance = min(outputs / 16 + 3, outputs / 2)
    # A block tells of one part of a fused projection, such as its keys.
    small_in_a_block = census.amax(1) > 0.75 * CENSUS_ROWS
    is_outlier = (totals > beyond_chance) | small_in_a_block

    # Many channels that each pass can fail together. Then all of that matrix's are outliers.
    small_in_the_rest = totals.masked_fill(is_outlier, 0).sum(1, keepdim=True)
    return is_outlier | (small_in_the_rest > _MOST_SMALL * outputs * inputs + 3)


class _Columns(NamedTuple):
    """The outlier channels of all matrices end to end, each with its column of weights."""

    starts: Pointer
    """Matrix `m` has entries `starts[m]:starts[m + 1]`."""
    channels: Pointer
    weights: Pointer


class _Experts(NamedTuple):
    """How many rows each expert has, in order."""

    counts: Pointer
    experts: int


@function
def _matrix_of(row: int, head: int, experts: _Experts) -> int:
    """The matrix of the stack that a row goes through. A stack has heads or experts, never both."""
    end = 0
    for expert in range(experts.experts - 1):
        end += experts.counts[expert]
        if row < end:
            return expert
    return head + experts.experts - 1


def _mask(task: Task, out: Heads, x: Heads, masks: Pointer, experts: _Experts, width: int) -> None:
    head = task.column
    for row in range(task.start, task.stop):
        mask = at(masks, _matrix_of(row, head, experts))
        for i in range(0, width, WIDTH):
            count = width - i
            kept = load_part(head_at(x, row, head) + i, count) * load_part(mask + i, count)
            store_part(head_at(out, row, head) + i, kept, count)


def _add_product(
    task: Task, out: Heads, x: Heads, columns: _Columns, experts: _Experts, outputs: int
) -> None:
    head, part = divmod(task.column, ceil_div(outputs, _OUTPUTS_PER_TASK))
    first = part * _OUTPUTS_PER_TASK
    end = min(first + _OUTPUTS_PER_TASK, outputs)

    for row in range(task.start, task.stop):
        matrix = _matrix_of(row, head, experts)
        target = head_at(out, row, head)
        for entry in range(columns.starts[matrix], columns.starts[matrix + 1]):
            activation = head_at(x, row, head)[columns.channels[entry]]
            weights = at(columns.weights, entry)
            for i in range(first, end, WIDTH):
                store(target + i, fma(activation, load(weights + i), load(target + i)))


def _restore(
    task: Task, out: Pointer, tokens: Pointer, first_token: int, columns: _Columns, table_rows: int
) -> None:
    for row in range(task.start, task.stop):
        index = tokens[row] - first_token
        if 0 <= index < table_rows:
            for entry in range(columns.starts[1]):
                at(out, row)[columns.channels[entry]] = at(columns.weights, entry)[index]


def _exact_columns(weight: Tensor | Quantized, matrices: Tensor, channels: Tensor) -> Tensor:
    """These columns of these matrices as rows of float32."""

    def pick(stack: Tensor, columns: Tensor) -> Tensor:
        return stack.reshape(-1, *stack.shape[-2:])[matrices, :, columns]

    if isinstance(weight, Tensor):
        return pick(weight, channels).float()
    groups = channels // weight.group
    steps = weight.decoded(pick(weight.codes, channels)) - pick(weight.zeros, groups)
    return steps * pick(weight.scales, groups)


class Outliers:
    """The outlier channels of one matrix or a stack, and their share of the product.

    `counts` are the rows of each expert, or `None` where the stack is not one of experts.
    """

    def __init__(self, launch: Launcher, weight: Tensor | Quantized, is_outlier: Tensor) -> None:
        self._launch = launch
        self._outputs = weight.shape[-2]
        self._masks = (~is_outlier).float()

        matrices, channels = is_outlier.nonzero(as_tuple=True)
        weights = _exact_columns(weight, matrices, channels)
        matters = weights.any(1)  # for a column of zeros, the mask is all it takes
        self._columns = _Columns(
            starts=torch.searchsorted(matrices[matters], torch.arange(len(is_outlier) + 1)),
            channels=channels[matters],
            weights=functional.pad(weights[matters], (0, -self._outputs % WIDTH)).contiguous(),
        )

    def zeroed_in(self, x: Tensor, counts: Tensor | None) -> Tensor:
        """A copy of `x` without the outlier channels."""
        out = torch.empty(x.shape, dtype=torch.float32)
        self._launch(
            _mask,
            by_heads(out),
            by_heads(x),
            self._masks,
            self._experts(counts),
            x.shape[-1],
            rows=len(x),
            rows_per_task=4,
            columns=head_count(x),
        )
        return out

    def add_product(self, out: Tensor, x: Tensor, counts: Tensor | None) -> None:
        """Add the outlier channels' share to `out`, whose rows are padded to whole vectors."""
        self._launch(
            _add_product,
            by_heads(out),
            by_heads(x),
            self._columns,
            self._experts(counts),
            self._outputs,
            rows=len(x),
            rows_per_task=16,
            columns=head_count(x) * ceil_div(self._outputs, _OUTPUTS_PER_TASK),
        )

    def restore(self, rows: Tensor, tokens: Tensor, first_token: int) -> None:
        """Put the exact weights into rows that were looked up in the rounded table."""
        self._launch(
            _restore, rows, tokens, first_token, self._columns, self._outputs, rows=len(rows)
        )

    def _experts(self, counts: Tensor | None) -> _Experts:
        if counts is None:
            return _Experts(_ONE_EXPERT, 1)
        return _Experts(counts, len(self._masks))
