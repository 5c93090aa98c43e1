"""Multimodal RoPE (M-RoPE), in which a token has a position in time, in rows and in columns."""

from collections.abc import Iterator

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.rope import Rope, random_table, rotate

AXES = 3


class MultimodalRotary(nn.Module):
    """The reference's M-RoPE."""

    def __init__(self, target: Target, axes: tuple[int, ...], table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table.to(target.device))
        self.axis_of_column = nn.Buffer(torch.tensor(axes + axes).to(target.device))

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        table_rows = positions[self.axis_of_column].T.long()
        angles = self.table.gather(0, table_rows)
        return rotate(q, angles), rotate(k, angles)


@frozen(kw_only=True)
class MropeSpec(OpSpec[Rope]):
    """A `Rope` whose positions are `[3, rows]`, with any strides. Its table is as for `RopeSpec`.

    Where a row's three positions are equal, the result is that of plain RoPE.
    """

    name = "mrope"

    axes: tuple[int, ...]
    """For each frequency, which of the three positions it follows."""

    def reference(self, target: Target, table: Tensor) -> Rope:
        return MultimodalRotary(target, self.axes, table)

    def probe(self, data: CaseData, rows: int, table: Tensor) -> Iterator[Call]:
        q = data.random(rows, 4 * table.shape[1])
        k = data.random(rows, table.shape[1])
        yield Call((q, k, data.integers(len(table), AXES, rows)), strided=True)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        layouts = {
            "in sections": (0,) * 16 + (1,) * 24 + (2,) * 24,
            "interleaved": (0, 1, 2) * 6 + (0,),
        }
        for name, axes in layouts.items():
            size = 2 * len(axes)
            table = random_table(data, size)
            calls = []
            for rows in (1, 7, 33):
                q = data.random(rows, 3 * size)
                k = data.random(rows, size)
                positions = data.integers(len(table), AXES, rows)
                calls.append(Call((q, k, positions), strided=True))
            yield Case(name, cls(axes=axes), {"table": table}, calls)
