"""The short convolution. A program takes some channels of one row.

That of a sequence's first row takes all the rows that read its slot, and then stores the state, so
no other sees the slot change. A slot has the inputs of the last settled tokens, and then those of
the logged ones.
"""

import triton.language as tl
from torch import Tensor

from xllm.backend import Target, ceil_div
from xllm.backend.ops.short_conv import ShortConvSpec
from xllm_cuda.kernels import Varying, kernel
from xllm_cuda.kernels.plan_columns import (
    COLUMNS,
    EARLIER,
    LATER,
    REPLAY_SNAPSHOT,
    REPLAY_SNAPSHOT_AFTER,
    REPLAYED,
    SETTLED,
    SNAPSHOT,
    SOURCE,
    TARGET,
)

_BLOCK = 512


@kernel
def _input(inputs: tl.tuple, index: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """One of a sequence's inputs: those stored in its slot, and then its rows."""
    in_slot, has_slot, stored, in_step, x_stride, mask = inputs
    is_stored = index < stored
    old = tl.load(in_slot + index * CHANNELS, mask & is_stored & has_slot, other=0.0)
    new = tl.load(in_step + (index - stored).to(tl.int64) * x_stride, mask & (index >= stored), 0.0)
    return tl.where(is_stored, old, new.to(tl.float32))


@kernel
def _keep(
    slot: tl.tensor,
    mask: tl.tensor,
    inputs: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """In rising order, so that the slot may be the one that is read."""
    for index in range(start, end):
        values = _input(inputs, index, CHANNELS)
        tl.debug_barrier()
        tl.store(slot + (index - start) * CHANNELS, values, mask)


@kernel
def _short_conv(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    plan: Varying,
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SLOT_VALUES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    run = plan + row * COLUMNS
    earlier = tl.load(run + EARLIER)
    history = TAPS - 1
    if (earlier > 0) & (earlier < history):
        return

    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < CHANNELS
    slots = states + channels
    source = tl.load(run + SOURCE).to(tl.int64)
    replayed = tl.load(run + REPLAYED)
    rows = earlier + 1 + tl.load(run + LATER)
    stored = history + replayed
    in_step = x + (row - earlier) * x_stride + channels
    inputs = (slots + source * SLOT_VALUES, source != 0, stored, in_step, x_stride, mask)

    for i in range(tl.where(earlier == 0, tl.minimum(rows, history), 1)):
        oldest = replayed + earlier + i
        total = tl.load(bias + channels, mask)
        for tap in tl.static_range(TAPS):
            factor = tl.load(weight + tap * CHANNELS + channels, mask)
            total += factor * _input(inputs, oldest + tap, CHANNELS)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + (row + i) * CHANNELS + channels, total, mask)

        snapshot = tl.load(run + i * COLUMNS + SNAPSHOT).to(tl.int64)
        if snapshot != 0:
            _keep(slots + snapshot * SLOT_VALUES, mask, inputs, oldest + 1, oldest + TAPS, CHANNELS)

    if earlier == 0:
        in_replay = tl.load(run + REPLAY_SNAPSHOT).to(tl.int64)
        if in_replay != 0:
            after = tl.load(run + REPLAY_SNAPSHOT_AFTER)
            _keep(slots + in_replay * SLOT_VALUES, mask, inputs, after, after + history, CHANNELS)
        target = tl.load(run + TARGET).to(tl.int64)
        if target != 0:
            settled = tl.load(run + SETTLED)
            _keep(slots + target * SLOT_VALUES, mask, inputs, settled, stored + rows, CHANNELS)


class ShortConv:
    """A depthwise causal convolution, with its state."""

    def __init__(self, target: Target, spec: ShortConvSpec, weight: Tensor, bias: Tensor) -> None:
        self._spec = spec
        self._weight = weight.T.contiguous().to(target.device, copy=True)
        self._bias = bias.to(target.device, copy=True)

    def __call__(self, plan: Tensor, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        out = x.new_empty(x.shape)
        _short_conv[len(x), ceil_div(spec.channels, _BLOCK)](
            out=out,
            x=x,
            x_stride=x.stride(0),
            plan=plan,
            states=states,
            weight=self._weight,
            bias=self._bias,
            SLOT_VALUES=states.stride(0),
            CHANNELS=spec.channels,
            TAPS=spec.taps,
            SILU=spec.silu,
            BLOCK=_BLOCK,
        )
        return out, states
