"""LoRA in a mixed batch: each row gets the low-rank update of its own adapter."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


class Lora(Protocol):
    """The updates of one matrix, with a slot for each adapter. All slots start empty."""

    def install(self, slot: int, a: Tensor, b: Tensor, /) -> None:
        """Replace a slot's update, where captured graphs see it too.

        `a` is `[rank, inputs]` and `b` is `[rank, outputs]`, on the host. The rank may be 0.
        For fused projections most of `b` is zeros: each has its own components and columns.
        """

    def __call__(self, base: Tensor, x: Tensor, slots: Tensor, /) -> Tensor:
        """`base + x @ a.T @ b`, by each row's slot. It may overwrite `base`.

        `slots` is int32 and `[rows, 1]`. A row whose slot is 0 or empty keeps its bits.
        """


class MaskedLora(nn.Module):
    """The reference's `Lora`. Each row goes through every adapter, so no shape depends on data."""

    def __init__(self, target: Target, spec: "LoraSpec") -> None:
        super().__init__()
        self.spec = spec
        components = spec.slots * spec.rank
        zeros = partial(torch.zeros, dtype=target.activation_dtype, device=target.device)
        self.a = nn.Buffer(zeros(components, spec.inputs))
        self.b = nn.Buffer(zeros(components, spec.outputs))
        owners = torch.arange(components, dtype=torch.int32) // spec.rank + 1
        self.owners = nn.Buffer(owners.to(target.device))

    def install(self, slot: int, a: Tensor, b: Tensor) -> None:
        rank = self.spec.rank
        for stack, matrix in (self.a, a), (self.b, b):
            padded = functional.pad(matrix, (0, 0, 0, rank - len(matrix)))
            stack[(slot - 1) * rank : slot * rank] = padded.to(stack.dtype).to(stack.device)

    def forward(self, base: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        shrunk = self.a.index_select(1, x).T if self.spec.looks_up else x @ self.a.T
        own = torch.where(self.owners == slots, shrunk, 0)
        return base + own @ self.b


@frozen(kw_only=True)
class LoraSpec(OpSpec[Lora]):
    """Room for so many updates of an `[outputs, inputs]` matrix, each up to `rank`."""

    name = "lora"

    inputs: int
    outputs: int
    slots: int
    rank: int
    looks_up: bool = False
    """For a token table: `x` holds int32 token ids, which stand for one-hot rows."""

    def reference(self, target: Target) -> Lora:
        return MaskedLora(target, self)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        in_runs = [0, 0, 1, 1, 1, 1, 1, 1, 1, 3, 4, 4, 2, 2, 2, 0, 2, 1, 3, 3, 3]
        for inputs, outputs, looks_up in [(37, 83, False), (160, 320, False), (67, 64, True)]:
            spec = cls(inputs=inputs, outputs=outputs, slots=4, rank=40, looks_up=looks_up)
            updates = [(data.weight(r, inputs), data.weight(outputs, r).T) for r in (40, 3, 24)]
            _, fused = updates[-1]
            fused[:8, 40:] = 0
            fused[8:, :48] = 0

            calls = []
            for slots in ([2], in_runs):
                rows = len(slots)
                x = data.integers(inputs, rows) if looks_up else data.random(rows, inputs)
                arguments = data.random(rows, outputs), x, torch.tensor(slots).int()[:, None]
                calls.append(Call(arguments, through=partial(_filled, updates)))
            yield Case(f"{inputs} to {outputs}", spec, {}, calls)


def _filled(updates: list[tuple[Tensor, Tensor]], op: Lora) -> Callable[..., Tensor]:
    """The op with these updates, each in a slot that has held the first. The last stays empty."""
    for slot, update in enumerate(updates, 1):
        op.install(slot, *updates[0])
        op.install(slot, *update)
    return lambda base, x, slots: op(base.clone(), x, slots)
