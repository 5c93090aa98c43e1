"""The projections of a layer's experts, as one grouped product."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Protocol, get_args

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.activation import ACTIVATIONS, Activation, Gated, telling_row
from xllm.backend.ops.matrix import keep_matrix, some_outputs, widened_part
from xllm.backend.quantized import Code, Quantized

_USUALLY_CHOSEN = 4


class GroupedMatmul(Protocol):
    """A product of rows that are sorted by expert."""

    def __call__(self, x: Tensor, counts: Tensor, /) -> Tensor:
        """The first `counts[0]` rows times expert 0's weight, the next times expert 1's, and so on.

        Then the gated activation, if there is one. `counts` is int32, stays on the device and may
        hold zeros. It adds up to the rows unless the spec is `partial`, when the other rows'
        results may be anything.
        """


class Experts(nn.Module):
    """The reference's `GroupedMatmul`."""

    capturable = False  # it reads the counts on the host

    def __init__(
        self, target: Target, weight: Tensor | Quantized, activation: Activation | None
    ) -> None:
        super().__init__()
        self.weight = keep_matrix(weight, target)
        self.activation = Gated(activation) if activation else nn.Identity()

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        sizes = counts.tolist()
        *groups, uncounted = x.split_with_sizes([*sizes, len(x) - sum(sizes)])
        products = [
            functional.linear(rows, self.weight[expert])
            for expert, rows in enumerate(groups)
            if len(rows)
        ]
        products.append(x.new_zeros(len(uncounted), self.weight.shape[1]))
        result: Tensor = self.activation(torch.cat(products))
        return result


@frozen(kw_only=True)
class GroupedSpec(OpSpec[GroupedMatmul]):
    """A grouped product with an `[experts, outputs, inputs]` weight."""

    name = "grouped_matmul"

    experts: int
    inputs: int
    outputs: int
    """Of the product. With an activation, the op's result is half as wide."""
    activation: Activation | None
    partial: bool = False
    """Whether rows for other devices' experts follow the counted ones."""

    @property
    def features(self) -> frozenset[str]:
        return frozenset({"expert_parallel"} if self.partial else ())

    def reference(self, target: Target, weight: Tensor | Quantized) -> GroupedMatmul:
        return Experts(target, weight, self.activation)

    def probe(self, data: CaseData, rows: int, weight: Tensor | Quantized) -> Iterator[Call]:
        """Rows go to random experts. Some of them are judged, in some of their outputs."""
        owners = data.integers(self.experts, rows * _USUALLY_CHOSEN).sort().values
        counts = owners.bincount(minlength=self.experts).int()
        experts = sorted({int(owners[row]) for row in (0, len(owners) // 2, -1)})
        judged_rows = torch.isin(owners, torch.tensor(experts))

        width = self.outputs // 2 if self.activation else self.outputs
        judged = some_outputs(width)
        outputs = torch.cat([judged, judged + width]) if self.activation else judged
        part = widened_part(weight, lambda all_: torch.stack([all_[e][outputs] for e in experts]))
        judge = Experts(data.host, part, self.activation)
        yield Call(
            (data.rows_for(weight, len(owners)), counts),
            judge=lambda x, counts: judge(x[judged_rows], counts[experts]),
            judged=lambda out: out[judged_rows][:, judged],
        )

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for (inputs, outputs), activation in product([(37, 42), (128, 256)], (None, *ACTIVATIONS)):
            calls = [
                Call((data.random(sum(counts), inputs), _counts(*counts)))
                for counts in ([0, 0, 0, 0, 1], [3, 0, 70, 1, 0])
            ]
            name = f"{inputs} to {outputs} with {activation or 'no activation'}"
            yield _case(name, data.weight(5, outputs, inputs), activation, calls)

        identity = torch.eye(256, dtype=data.target.dtype)[None]
        for activation in ACTIVATIONS:
            call = Call((telling_row(), _counts(1)), elementwise=True)
            yield _case(f"exactly {activation}", identity, activation, [call])

        for kind in get_args(Code):
            codes = data.quantized(kind, 32, 3, 42, 75)
            call = Call((data.rows_for(codes, 9, scale=0.1), _counts(2, 0, 7)))
            yield _case(f"experts in {kind}", codes, "silu", [call])

        calls = [
            Call((data.random(rows, 37), _counts(2, 0, 7)), through=_counted_rows(9))
            for rows in (9, 14)
        ]
        yield _case("partial experts", data.weight(3, 42, 37), "silu", calls, partial=True)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        call = Call((data.random(64, 1024), _counts(*[4] * 16)))
        return _case("4 rows for each of 16", data.weight(16, 1024, 1024), "silu", [call])


def _case(
    name: str,
    weight: Tensor | Quantized,
    activation: Activation | None,
    calls: list[Call],
    *,
    partial: bool = False,
) -> Case:
    experts, outputs, inputs = weight.shape
    spec = GroupedSpec(
        experts=experts, inputs=inputs, outputs=outputs, activation=activation, partial=partial
    )
    return Case(name, spec, {"weight": weight}, calls, multiplies=True)


def _counts(*counts: int) -> Tensor:
    return torch.tensor(counts, dtype=torch.int32)


def _counted_rows(rows: int) -> Callable[[GroupedMatmul], GroupedMatmul]:
    return lambda op: lambda x, counts: op(x, counts)[:rows]
