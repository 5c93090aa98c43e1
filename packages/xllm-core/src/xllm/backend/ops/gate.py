"""The product of two activations, one of them through a function."""

from collections.abc import Callable, Iterator
from typing import Literal, Protocol

import torch
from attrs import frozen
from torch import Tensor
from torch.nn import functional

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec

GateFunction = Literal["identity", "sigmoid", "silu", "relu"]

_FUNCTIONS: dict[GateFunction, Callable[[Tensor], Tensor]] = {
    "identity": lambda gate: gate,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "relu": torch.relu,
}


class Gate(Protocol):
    """An elementwise gate."""

    def __call__(self, gate: Tensor, x: Tensor, /) -> Tensor:
        """`function(gate) * x`. The gate has one column or as many as `x`, and any stride."""


@frozen(kw_only=True)
class GateSpec(OpSpec[Gate]):
    """For rows of any width."""

    name = "gate"

    function: GateFunction

    def reference(self, target: Target) -> Gate:
        function = _FUNCTIONS[self.function]
        return lambda gate, x: function(gate) * x

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for function in _FUNCTIONS:
            calls = [
                Call((data.random(rows, gates, scale=scale), data.random(rows, width)), rows == 7)
                for rows, gates, width, scale in [(1, 1, 1, 1), (7, 37, 37, 3), (3, 1, 2560, 30)]
            ]
            yield Case(function, cls(function=function), {}, calls)
