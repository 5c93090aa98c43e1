"""Projections on packed weights: plain, for each head, for each expert, and the token table."""

import warnings
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend import GatedActivation, Quantized
from xllm_cpu.jit import amx
from xllm_cpu.jit.byte_tile import BLOCK, BLOCK_BYTES, multiplies_bytes
from xllm_cpu.jit.codes import panel_size
from xllm_cpu.jit.compiler import ceil_div, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.matmul import FEW_ROWS, Shape, matmul
from xllm_cpu.jit.pointers import at, every, strided
from xllm_cpu.jit.tiles import STREAMS
from xllm_cpu.jit.vectors import load, store
from xllm_cpu.kernels.heads import Heads, by_heads, head_at
from xllm_cpu.kernels.packing import Panels
from xllm_cpu.kernels.rounding import round_rows, round_to_bytes, row_words
from xllm_cpu.launcher import ALL_ROWS, Launcher, Task
from xllm_cpu.machine import HAS_AMX, WIDTH
from xllm_cpu.memory import WeightStore

_PREFETCH_DISTANCE = 16 * WIDTH
_PART_BYTES = 32 << 10
_LEAST_TASKS_PER_THREAD = 4
_ROWS_PER_TASK = 96
_EXPERT_SHARES_PER_THREAD = 32
_NO_BIAS = torch.zeros(1, dtype=torch.float32)  # never read


class _Extent(NamedTuple):
    """Some depth, and the elements that it takes in a panel and in a row of activations."""

    depth: int
    in_panel: int
    in_row: int


class _Weights(NamedTuple):
    """A stack of packed matrices, and how each is dealt out to tasks.

    Slice `s` has panels `s`, `s + slices` and so on: one from each of `STREAMS` parts of the
    matrix. So each of a thread's tasks reads on where the last one left off.
    """

    packed: Pointer
    panels: int
    slices: int
    group_size: int
    whole: _Extent
    part: _Extent
    """How much of the depth all rows go through before any goes further."""
    uses_amx: int


@inlined
def _multiply_slice(
    out: Pointer, x: Pointer, rows: int, weights: _Weights, matrix: int, index: int, add: bool
) -> None:
    """The product with slice `index` of one matrix.

    Few rows read two panels side by side and just once. More rows read them part by part, and
    fetch the next part meanwhile, so memory stays as busy as the arithmetic.
    """
    panels = every(at(weights.packed, matrix * weights.panels + index), weights.slices)
    panel_count = ceil_div(weights.panels - index, weights.slices)
    reads_once = rows <= FEW_ROWS and panel_count == STREAMS
    part = weights.whole if reads_once else weights.part
    distance = _PREFETCH_DISTANCE if reads_once else part.in_panel
    amx_rows = rows - rows % amx.ROWS if weights.uses_amx else 0

    for done in range(ceil_div(weights.whole.depth, part.depth)):
        depth = min(part.depth, weights.whole.depth - done * part.depth)
        shape = Shape(panel_count, weights.slices * WIDTH, depth, weights.group_size)
        current = panels + done * part.in_panel
        upcoming = current + distance
        if panel_count == 1:  # its streams are the halves of one part
            size = panel_size(panels, depth, weights.group_size)
            upcoming = strided(upcoming, size // STREAMS)

        target = out + index * WIDTH
        source = x + done * part.in_row
        accumulate = add or done > 0
        if HAS_AMX and amx_rows:
            amx.amx_matmul(target, source, amx_rows, current, shape, accumulate, upcoming)
        if amx_rows < rows:
            target, source = at(target, amx_rows), at(source, amx_rows)
            matmul(target, source, rows - amx_rows, current, shape, accumulate, upcoming)


def _project(
    task: Task, out: Pointer, x: Heads, weights: _Weights, bias: Pointer, has_bias: int
) -> None:
    head, index = divmod(task.column, weights.slices)
    rows = task.stop - task.start
    width = weights.panels * WIDTH
    target = at(out, task.start) + head * width

    if has_bias:
        for row in range(rows):
            for i in range(index * WIDTH, width, weights.slices * WIDTH):
                store(at(target, row) + i, load(bias + i))
    _multiply_slice(target, head_at(x, task.start, head), rows, weights, head, index, has_bias != 0)


def _project_experts(
    task: Task,
    out: Pointer,
    x: Pointer,
    weights: _Weights,
    counts: Pointer,
    experts: int,
    shares: int,
) -> None:
    """One share of the slices of all experts that have rows. The others' weights are never read."""
    slices = 0
    for expert in range(experts):
        slices += weights.slices if counts[expert] else 0
    first = slices * task.column // shares
    end = slices * (task.column + 1) // shares

    for expert in range(experts):
        rows = counts[expert]
        if rows == 0:
            continue
        for index in range(max(first, 0), min(end, weights.slices)):
            _multiply_slice(out, x, rows, weights, expert, index, False)
        first -= weights.slices
        end -= weights.slices
        out = at(out, rows)
        x = at(x, rows)


def _reorder(task: Task, out: Pointer, x: Pointer, order: Pointer, width: int) -> None:
    for row in range(task.start, task.stop):
        for i in range(width):
            at(out, row)[i] = at(x, row)[order[i]]


class _Product(ABC):
    """What the projections share: packed weights, and the steps that ready the rows for them."""

    def __init__(
        self, launch: Launcher, store: WeightStore, weight: Tensor | Quantized, precise: bool
    ) -> None:
        """If `precise`, activations keep 16 bits even where bytes would be faster."""
        self._launch = launch
        self._order = weight.order if isinstance(weight, Quantized) else None

        panels = Panels(launch, store, weight)
        self._panels = panels
        self._takes_bytes = (
            isinstance(weight, Quantized)
            and multiplies_bytes(weight.bits)
            and panels.group_size % BLOCK == 0
            and not precise
        )
        self._padded_outputs = panels.count * WIDTH
        self._weights = _Weights(
            packed=panels.packed,
            panels=panels.count,
            slices=self._slices(),
            group_size=panels.group_size,
            whole=self._extent(panels.depth),
            part=self._extent(self._part_depth()),
            uses_amx=False,
        )

        suits_amx = self._takes_bytes or panels.packed.element == "fixed16"
        if suits_amx and panels.group_size % BLOCK == 0 and amx.is_permitted():
            self._try_amx()

    def _try_amx(self) -> None:
        """Use AMX if, on this processor, it gives the register tile's bits for the first slice."""
        panels = self._panels
        most_depth = amx.MOST_DEPTH - amx.MOST_DEPTH % panels.group_size
        part = self._extent(min(self._weights.part.depth, most_depth))
        with_amx = self._weights._replace(part=part, uses_amx=True)

        generator = torch.Generator().manual_seed(0)
        x = torch.randn(amx.ROWS, panels.inputs, generator=generator, dtype=torch.float32)
        rows = self._rounded(x)

        def first_slice(weights: _Weights) -> Tensor:
            out = torch.zeros(amx.ROWS, self._padded_outputs, dtype=torch.float32)
            arguments = out, by_heads(rows), weights, _NO_BIAS, False
            self._launch(_project, *arguments, rows=amx.ROWS, rows_per_task=ALL_ROWS)
            return out.view(torch.int32)

        if first_slice(with_amx).equal(first_slice(self._weights)):
            self._weights = with_amx
        else:
            warnings.warn("AMX gave a wrong product, so it is not used there", stacklevel=1)

    def _slices(self) -> int:
        """Slices have a panel for each stream, unless that leaves the threads too few tasks."""
        panels = self._panels
        slices = ceil_div(panels.count, STREAMS)
        is_enough = panels.matrices * slices >= _LEAST_TASKS_PER_THREAD * self._launch.threads
        return slices if is_enough else panels.count

    def _part_depth(self) -> int:
        """Whole groups that cut a panel evenly, into parts of about `_PART_BYTES`."""
        panels = self._panels
        unit = panels.group_size or WIDTH
        parts = ceil_div(panels.packed.tensor[0].nbytes, _PART_BYTES)
        return min(ceil_div(panels.depth, parts * unit) * unit, panels.depth)

    def _extent(self, depth: int) -> _Extent:
        panels = self._panels
        in_panel = panels.packed.tensor.stride(0) * depth // panels.depth
        if self._takes_bytes:
            return _Extent(depth, in_panel, depth // BLOCK * BLOCK_BYTES)
        if panels.group_size:
            return _Extent(depth, in_panel, row_words(depth, panels.group_size))
        return _Extent(depth, in_panel, depth)

    @abstractmethod
    def _multiply(self, out: Tensor, x: Tensor, counts: Tensor | None) -> None:
        """Launch the tile on rows that are ready for it."""

    def _product(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        panels = self._panels
        if x.shape[-1] != panels.inputs:
            raise ValueError(
                f"rows of {x.shape[-1]} cannot go through a projection of {panels.inputs} inputs"
            )
        out = torch.empty(*x.shape[:-1], self._padded_outputs, dtype=torch.float32)
        x = self._in_weight_order(x)

        rows = panels.outliers.zeroed_in(x, counts) if panels.outliers else x
        self._multiply(out, self._rounded(rows), counts)
        if panels.outliers:
            panels.outliers.add_product(out, x, counts)

        return out if panels.outputs == self._padded_outputs else out[..., : panels.outputs]

    def _rounded(self, x: Tensor) -> Tensor:
        """The rows as the tile takes them."""
        panels = self._panels
        if self._takes_bytes:
            return round_to_bytes(self._launch, x, panels.depth)
        return round_rows(self._launch, x, panels.group_size) if panels.group_size else x

    def _in_weight_order(self, x: Tensor) -> Tensor:
        if self._order is None:
            return x
        out = torch.empty(x.shape, dtype=torch.float32)
        self._launch(_reorder, out, x, self._order, x.shape[1], rows=len(x))
        return out


class Projection(_Product):
    """A linear layer on `[rows, inputs]`, or with a stack of weights on `[rows, heads, inputs]`."""

    def __init__(
        self,
        launch: Launcher,
        store: WeightStore,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        precise: bool = True,
    ) -> None:
        super().__init__(launch, store, weight, precise)
        self._has_bias = bias is not None
        self._bias = _NO_BIAS
        if bias is not None:
            self._bias = torch.zeros(self._padded_outputs, dtype=torch.float32)
            self._bias[: len(bias)] = bias

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)

    def lookup(self, tokens: Tensor, first_token: int = 0) -> Tensor:
        """The rows of a table that starts at `first_token`, and zeros for tokens that it lacks."""
        return self._panels.rows(tokens, first_token)

    def _multiply(self, out: Tensor, x: Tensor, counts: Tensor | None) -> None:
        self._launch(
            _project,
            out,
            by_heads(x),
            self._weights,
            self._bias,
            self._has_bias,
            rows=len(x),
            rows_per_task=_ROWS_PER_TASK,
            columns=self._panels.matrices * self._weights.slices,
        )


class Experts(_Product):
    """A grouped matmul: each expert's projection of its own rows, and then the activation."""

    def __init__(
        self,
        launch: Launcher,
        store: WeightStore,
        weight: Tensor | Quantized,
        activation: GatedActivation | None,
        precise: bool,
    ) -> None:
        super().__init__(launch, store, weight, precise)
        self._activation = activation

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        out = self._product(x, counts)
        return self._activation(out) if self._activation else out

    def _multiply(self, out: Tensor, x: Tensor, counts: Tensor | None) -> None:
        assert counts is not None
        shares = _EXPERT_SHARES_PER_THREAD * self._launch.threads
        self._launch(
            _project_experts,
            out,
            x,
            self._weights,
            counts,
            self._panels.matrices,
            shares,
            rows=len(x),
            rows_per_task=ALL_ROWS,
            columns=shares,
        )
