"""LoRA as two products on each run of rows that share an adapter: shrink, and then expand.

Both matrices lie in panels of floats. A panel of `b` keeps only the components that are not zero
there, so a fused projection costs what its parts would.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xllm.backend.ops.lora import LoraSpec
from xllm_cpu.jit.compiler import ceil_div, inlined
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.matmul import Shape, matmul
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.jit.tiles import STREAMS
from xllm_cpu.jit.vectors import load, store
from xllm_cpu.kernels.elementwise import scale_add
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import CONVERTS_FLOAT16, TILE_ROWS, WIDTH
from xllm_cpu.memory import map_for_reading, reserve

_SHRINK_ROWS = TILE_ROWS
_EXPAND_ROWS = 4 * TILE_ROWS
_EXPAND_PANELS = 32

# What is known of each panel of `b`. A block is a run of panels that have the same components.
_OFFSET, _FIRST_COMPONENT, _DEPTH, _BLOCK_END = _FIELDS = range(4)
_FIELD_COUNT = len(_FIELDS)


class _Updates(NamedTuple):
    """A row for each slot in each of these. Slot 0 stays empty."""

    a: Pointer
    a_panels: Pointer
    b: Pointer
    b_layout: Pointer


@inlined
def _run_end(slots: Pointer, start: int, stop: int) -> int:
    """The first row after `start` that has another adapter."""
    end = start + 1
    while end < stop and at(slots, end)[0] == at(slots, start)[0]:
        end += 1
    return end


def _shrink(
    task: Task, shrunk: Pointer, x: Pointer, slots: Pointer, updates: _Updates, inputs: int
) -> None:
    panel_size = inputs * WIDTH
    row = task.start
    while row < task.stop:
        end = _run_end(slots, row, task.stop)
        slot = at(slots, row)[0]
        count = updates.a_panels[slot]
        if count:
            panels = strided(at(updates.a, slot), panel_size)
            upcoming = strided(at(updates.b, slot), count * panel_size // STREAMS)
            shape = Shape(count, WIDTH, inputs, 0)
            matmul(at(shrunk, row), at(x, row), end - row, panels, shape, count < 0, upcoming)
        row = end


def _look_up(
    task: Task, shrunk: Pointer, tokens: Pointer, slots: Pointer, updates: _Updates, inputs: int
) -> None:
    for row in range(task.start, task.stop):
        slot = at(slots, row)[0]
        for panel in range(updates.a_panels[slot]):
            vector = panel * inputs + tokens[row]
            store(at(shrunk, row) + panel * WIDTH, load(at(updates.a, slot) + vector * WIDTH))


def _expand(
    task: Task, out: Pointer, shrunk: Pointer, slots: Pointer, updates: _Updates, all_panels: int
) -> None:
    first_panel = task.column * _EXPAND_PANELS
    end_panel = min(first_panel + _EXPAND_PANELS, all_panels)
    row = task.start
    while row < task.stop:
        end = _run_end(slots, row, task.stop)
        slot = at(slots, row)[0]
        panel = first_panel if updates.a_panels[slot] else end_panel
        while panel < end_panel:
            layout = at(updates.b_layout, slot) + panel * _FIELD_COUNT
            count = min(layout[_BLOCK_END], end_panel) - panel
            depth = layout[_DEPTH]
            if depth:
                size = count * depth * WIDTH
                panels = strided(at(updates.b, slot) + layout[_OFFSET], depth * WIDTH)
                upcoming = strided(panels + size, size // STREAMS)
                target = at(out, row) + panel * WIDTH
                source = at(shrunk, row) + layout[_FIRST_COMPONENT]
                shape = Shape(count, WIDTH, depth, 0)
                matmul(target, source, end - row, panels, shape, depth > 0, upcoming)
            panel += count
        row = end


class PackedLora:
    """The CPU's `Lora`. A slot takes memory only as far as its adapter fills it."""

    def __init__(self, launch: Launcher, spec: LoraSpec, dtype: torch.dtype) -> None:
        self._launch = launch
        self._spec = spec
        self._dtype = dtype if CONVERTS_FLOAT16 or dtype != torch.float16 else torch.float32
        self._padded_rank = ceil_div(spec.rank, WIDTH) * WIDTH
        self._panels = ceil_div(spec.outputs, WIDTH)
        a_size = self._padded_rank * spec.inputs
        b_size = spec.rank * (self._panels + _EXPAND_PANELS) * WIDTH  # prefetches run on past it
        self._updates = _Updates(
            a=self._slot_memory(a_size),
            a_panels=torch.zeros(spec.slots + 1, dtype=torch.int32),
            b=self._slot_memory(max(b_size, a_size)),
            b_layout=torch.zeros(spec.slots + 1, self._panels * _FIELD_COUNT, dtype=torch.int32),
        )

    def install(self, slot: int, a: Tensor, b: Tensor) -> None:
        updates = self._updates
        updates.a_panels[slot] = ceil_div(len(a), WIDTH)
        if not len(a):
            return
        packed = self._packed(a.T).flatten()
        updates.a[slot, : len(packed)] = packed

        packed = self._packed(b)
        layout: list[int] = []
        offset = 0
        for panels, components in _blocks(packed):
            block = packed[panels.start : panels.stop, components.start : components.stop]
            updates.b[slot, offset : offset + block.numel()] = block.flatten()
            for _ in panels:
                layout += offset, components.start, len(components), panels.stop
                offset += len(components) * WIDTH
        updates.b_layout[slot] = torch.tensor(layout)
        map_for_reading(updates.b[slot])

    def __call__(self, base: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        spec = self._spec
        rows = len(base)
        shrunk = torch.empty(rows, self._padded_rank, dtype=torch.float32)
        shrink = _look_up if spec.looks_up else _shrink
        arguments = shrunk, x, slots, self._updates, spec.inputs
        self._launch(shrink, *arguments, rows=rows, rows_per_task=_SHRINK_ROWS)

        out = base
        if spec.outputs % WIDTH:  # the tile stores whole vectors
            padded = torch.empty(rows, self._panels * WIDTH, dtype=torch.float32)
            out = scale_add(self._launch, padded[:, : spec.outputs], base)
        self._launch(
            _expand,
            out,
            shrunk,
            slots,
            self._updates,
            self._panels,
            rows=rows,
            rows_per_task=_EXPAND_ROWS,
            columns=ceil_div(self._panels, _EXPAND_PANELS),
        )
        return out

    def _slot_memory(self, count: int) -> Tensor:
        slots = self._spec.slots + 1
        memory = reserve(slots * count * self._dtype.itemsize, huge_pages=False)
        return memory.view(self._dtype).view(slots, count)

    def _packed(self, matrix: Tensor) -> Tensor:
        """`[depth, columns]` as `[panels, depth, WIDTH]`, in `lane` order."""
        depth, columns = matrix.shape
        padded = functional.pad(matrix.to(self._dtype), (0, -columns % WIDTH))
        if self._dtype == torch.bfloat16:
            padded = padded.reshape(depth, -1, 2, WIDTH // 2).transpose(2, 3)
        return padded.reshape(depth, -1, WIDTH).transpose(0, 1)


def _blocks(packed: Tensor) -> Iterator[tuple[range, range]]:
    """Each run of panels whose values lie in the same range of components, with that range."""
    is_used = packed.any(dim=2).int()
    firsts = is_used.argmax(1)
    ends = (is_used * torch.arange(1, is_used.shape[1] + 1)).amax(1)

    start = 0
    for (first, end), panels in groupby(zip(firsts.tolist(), ends.tolist(), strict=True)):
        stop = start + len(list(panels))
        yield range(start, stop), range(first, end)
        start = stop
