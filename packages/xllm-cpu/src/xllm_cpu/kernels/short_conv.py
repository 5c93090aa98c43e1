"""The short convolution. A task takes some channels of the sequences that start in its rows.

A slot has the inputs of the last settled tokens, and then those of the logged ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xllm.backend import ceil_div, state_plan
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm_cpu.jit.compiler import function
from xllm_cpu.jit.language import Pointer
from xllm_cpu.jit.pointers import at, strided
from xllm_cpu.jit.vectors import exp, fma, load_part, store_part
from xllm_cpu.kernels.floats import copy_floats
from xllm_cpu.launcher import Launcher, Task
from xllm_cpu.machine import WIDTH

_CHANNELS_PER_TASK = 512


class _Filter(NamedTuple):
    """The op's weights."""

    weight: Pointer
    """A row for each tap."""
    bias: Pointer
    zeros: Pointer
    """Stands in for the slot of a new sequence."""
    taps: int
    channels: int
    silu: int


class _Inputs(NamedTuple):
    """Some channels of one sequence's inputs: those stored in its slot, and then its rows."""

    in_slot: Pointer
    stored: int
    in_step: Pointer
    channels: int


@function
def _token(inputs: _Inputs, index: int) -> Pointer:
    if index < inputs.stored:
        return at(inputs.in_slot, index)
    return at(inputs.in_step, index - inputs.stored)


@function
def _keep(slot: Pointer, inputs: _Inputs, start: int, end: int) -> None:
    """In rising order, so that the slot may be the one that is read."""
    for index in range(start, end):
        copy_floats(at(slot, index - start), _token(inputs, index), inputs.channels)


@function
def _convolve_row(out: Pointer, conv: _Filter, first: int, inputs: _Inputs, oldest: int) -> None:
    """Tap by tap, with the sums in `out`."""
    sums = conv.bias + first
    for tap in range(conv.taps):
        weight = at(conv.weight, tap) + first
        x = _token(inputs, oldest + tap)
        for i in range(0, inputs.channels, WIDTH):
            count = inputs.channels - i
            total = load_part(sums + i, count)
            total = fma(load_part(weight + i, count), load_part(x + i, count), total)
            store_part(out + i, total, count)
        sums = out

    if conv.silu:
        for i in range(0, inputs.channels, WIDTH):
            count = inputs.channels - i
            total = load_part(out + i, count)
            store_part(out + i, total / (1.0 + exp(0.0 - total)), count)


def _convolve(
    task: Task, out: Pointer, x: Pointer, plan: Pointer, states: Pointer, conv: _Filter
) -> None:
    first = task.column * _CHANNELS_PER_TASK
    channels = min(conv.channels - first, _CHANNELS_PER_TASK)
    history = conv.taps - 1

    def slot(number: int) -> Pointer:
        return strided(at(states, number) + first, conv.channels)

    for first_row in range(task.start, task.stop):
        run = at(plan, first_row)
        if run[state_plan.EARLIER]:
            continue
        rows = run[state_plan.LATER] + 1
        replayed = run[state_plan.REPLAYED]
        source = slot(run[state_plan.SOURCE]) if run[state_plan.SOURCE] else strided(conv.zeros, 0)
        inputs = _Inputs(source, history + replayed, at(x, first_row) + first, channels)

        for row in range(rows):
            _convolve_row(at(out, first_row + row) + first, conv, first, inputs, replayed + row)
            snapshot = at(run, row)[state_plan.SNAPSHOT]
            if snapshot:
                after = replayed + row + 1
                _keep(slot(snapshot), inputs, after, after + history)

        if run[state_plan.REPLAY_SNAPSHOT]:
            after = run[state_plan.REPLAY_SNAPSHOT_AFTER]
            _keep(slot(run[state_plan.REPLAY_SNAPSHOT]), inputs, after, after + history)
        if run[state_plan.TARGET]:
            end = inputs.stored + rows
            _keep(slot(run[state_plan.TARGET]), inputs, run[state_plan.SETTLED], end)


class ShortConv:
    """A depthwise causal convolution, with its state."""

    def __init__(self, launch: Launcher, spec: ShortConvSpec, weight: Tensor, bias: Tensor) -> None:
        self._launch = launch
        self._filter = _Filter(
            weight=weight.T.clone(memory_format=torch.contiguous_format),
            bias=bias.clone(),
            zeros=torch.zeros(_CHANNELS_PER_TASK),
            taps=spec.taps,
            channels=spec.channels,
            silu=int(spec.silu),
        )

    def __call__(self, plan: Tensor, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.empty(x.shape, dtype=torch.float32)
        columns = ceil_div(x.shape[1], _CHANNELS_PER_TASK)
        self._launch(
            _convolve,
            out,
            x,
            plan,
            states,
            self._filter,
            rows=len(x),
            rows_per_task=4,
            columns=columns,
        )
        return out, states
