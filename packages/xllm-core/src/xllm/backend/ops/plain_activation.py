"""Activations without a gate, as the MLPs of encoders have them."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from attrs import frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.activation import ACTIVATIONS, telling_row

PlainActivation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu", "tanh"]
"""`gelu` is the exact form, and `quick_gelu` is `x * sigmoid(QUICK_GELU_SLOPE * x)`."""

QUICK_GELU_SLOPE = 1.702

PLAIN_ACTIVATIONS: dict[PlainActivation, Callable[[Tensor], Tensor]] = {
    "gelu": ACTIVATIONS["gelu"],
    "gelu_tanh": ACTIVATIONS["gelu_tanh"],
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
    "relu": torch.relu,
    "silu": ACTIVATIONS["silu"],
    "tanh": torch.tanh,
}


@frozen(kw_only=True)
class PlainActivationSpec(OpSpec[Callable[[Tensor], Tensor]]):
    """One function of each value, for rows of any width. It may overwrite its input."""

    name = "plain_activation"

    activation: PlainActivation

    def reference(self, target: Target) -> Callable[[Tensor], Tensor]:
        function = PLAIN_ACTIVATIONS[self.activation]
        return lambda x: function(x.float()).to(x.dtype)

    def probe(self, data: CaseData, rows: int) -> Iterator[Call]:
        yield Call((data.random(rows, 1001, scale=3),))

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for activation in PLAIN_ACTIVATIONS:
            calls = [
                Call((data.random(rows, width, scale=scale),), strided=rows == 7)
                for rows, width, scale in [(1, 1, 1), (7, 37, 3), (3, 2560, 30)]
            ]
            if activation != "relu":  # whose zeros have no relative error
                calls.append(Call((telling_row(),), elementwise=True))
            yield Case(activation, cls(activation=activation), {}, calls)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        return Case("1024 rows", cls(activation="gelu"), {}, [Call((data.random(1024, 3072),))])
