"""The short convolution: depthwise and causal, over the last few tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend import state_plan
from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.recurrence import CASE_LOG_ROWS, Recurrence, prompt_call, steps_call


class _Runs(NamedTuple):
    """For each row, the inputs of its sequence: those stored in its slot, and then its rows."""

    states: Tensor
    x: Tensor
    source: Tensor
    stored: Tensor
    first_row: Tensor

    def inputs(self, start: Tensor, count: int) -> Tensor:
        """`[rows, count, channels]`. Those past a run's end are arbitrary."""
        index = start + torch.arange(count, device=start.device)
        in_slot = self.states[self.source, index.clamp(max=self.states.shape[1] - 1)]
        in_slot = torch.where(self.source[..., None] != 0, in_slot, 0)
        in_step = self.x[(self.first_row + index - self.stored).clamp(0, len(self.x) - 1)]
        return torch.where((index < self.stored)[..., None], in_slot, in_step)


class ShortConv(nn.Module):
    """The reference's convolution. No shape depends on the plan, so any graph can hold it.

    A slot has the inputs of the last settled tokens, and then those of the logged ones.
    """

    def __init__(self, target: Target, spec: "ShortConvSpec", weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.silu = spec.silu
        self.weight = nn.Buffer(weight.T.clone().contiguous().to(target.device))
        self.bias = nn.Buffer(bias.clone().to(target.device))

    def forward(self, plan: Tensor, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        columns = plan.long().T[..., None]
        earlier = columns[state_plan.EARLIER]
        replayed = columns[state_plan.REPLAYED]
        history = len(self.weight) - 1
        first_row = torch.arange(len(x), device=x.device)[:, None] - earlier
        runs = _Runs(states, x.float(), columns[state_plan.SOURCE], history + replayed, first_row)

        window = runs.inputs(replayed + earlier, history + 1)
        out = (window * self.weight).sum(1) + self.bias
        if self.silu:
            out = functional.silu(out)

        in_replay = runs.inputs(columns[state_plan.REPLAY_SNAPSHOT_AFTER], history)
        kept = runs.inputs(columns[state_plan.SETTLED], states.shape[1])
        is_first = earlier == 0
        for slots, values in (
            (columns[state_plan.SNAPSHOT], window[:, 1:]),
            (columns[state_plan.REPLAY_SNAPSHOT] * is_first, in_replay),
            (columns[state_plan.TARGET] * is_first, kept),
        ):
            states.index_put_((slots, torch.arange(values.shape[1], device=x.device)), values)
        return out.to(x.dtype), states


@frozen(kw_only=True)
class ShortConvSpec(OpSpec[Recurrence]):
    """A `Recurrence` with one input, `[rows, channels]`.

    Its float32 weight is `[channels, taps]`, with the last tap for a row's own token, and its bias
    `[channels]`. Inputs before a sequence's first token are zero.
    """

    name = "short_conv"

    channels: int
    taps: int
    silu: bool
    """Whether SiLU follows."""

    def slot_shape(self, log_rows: int) -> tuple[int, ...]:
        return self.taps - 1 + log_rows, self.channels

    def reference(self, target: Target, weight: Tensor, bias: Tensor) -> Recurrence:
        return ShortConv(target, self, weight, bias)

    def probe(self, data: CaseData, rows: int, **weights: Any) -> Iterator[Call]:
        if rows == 1:  # the steps have rows of their own
            yield steps_call(data, self.slot_shape(CASE_LOG_ROWS), self.channels)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for channels, taps, silu in [(37, 4, True), (600, 3, False)]:
            spec = cls(channels=channels, taps=taps, silu=silu)
            call = steps_call(data, spec.slot_shape(CASE_LOG_ROWS), channels)
            yield Case(f"{taps} taps", spec, spec.random_weights(data), [call])

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        spec = cls(channels=6144, taps=4, silu=True)
        call = prompt_call(data, 256, spec.slot_shape(0), spec.channels)
        return Case("256 rows", spec, spec.random_weights(data), [call])

    def random_weights(self, data: CaseData) -> dict[str, Tensor]:
        weight = data.random(self.channels, self.taps, scale=0.5)
        return {"weight": weight, "bias": data.random(self.channels)}
