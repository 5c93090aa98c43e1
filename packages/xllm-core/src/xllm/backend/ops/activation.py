"""Gated activations: SwiGLU and GeGLU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, Protocol

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec

Activation = Literal["silu", "gelu", "gelu_tanh"]
"""`gelu` is the exact form. One never stands in for another."""

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class GatedActivation(Protocol):
    """An activation with its gate."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """The activation of each row's first half, times its second half."""


class Gated(nn.Module):
    """The reference's `GatedActivation`."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate) * up


@frozen(kw_only=True)
class GatedActivationSpec(OpSpec[GatedActivation]):
    """One gated activation, for rows of any width."""

    name = "gated_activation"

    activation: Activation

    def reference(self, target: Target) -> GatedActivation:
        return Gated(self.activation)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for activation in ACTIVATIONS:
            calls = [
                Call((data.random(rows, 2 * width, scale=scale),), strided=rows == 7)
                for rows, width, scale in [(1, 1, 1), (7, 37, 3), (3, 2560, 30)]
            ]
            calls.append(Call((telling_row(),), elementwise=True))
            yield Case(activation, cls(activation=activation), {}, calls)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        return Case("256 rows", cls(activation="silu"), {}, [Call((data.random(256, 8192),))])


def telling_row() -> Tensor:
    """A row of 256 whose gates lie around -3, where the two GELUs differ by a tenth."""
    gates = torch.linspace(-3.5, -2, 128).bfloat16().float()
    return torch.cat([gates, torch.ones(128)])[None]
