"""The rotary position embedding, RoPE."""

from collections.abc import Iterator
from typing import Protocol

import torch
from attrs import frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec

_TABLE_ROWS = 500


class Rope(Protocol):
    """RoPE on queries and keys."""

    def __call__(self, q: Tensor, k: Tensor, positions: Tensor, /) -> tuple[Tensor, Tensor]:
        """Rotate channel `i` of each head with channel `i + head_size / 2`."""


class Rotary(nn.Module):
    """The reference's `Rope`."""

    def __init__(self, target: Target, table: Tensor) -> None:
        super().__init__()
        self.table = nn.Buffer(table.to(target.device))

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = self.table[positions]
        return rotate(q, angles), rotate(k, angles)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE, with a row of the table for each row of `x`."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x.reshape(len(x), -1, angles.shape[1]).chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return rotated.flatten(1).to(x.dtype)


@frozen(kw_only=True)
class RopeSpec(OpSpec[Rope]):
    """RoPE with a float32 `[positions, head_size]` table: cosines, then sines."""

    name = "rope"

    head_size: int

    def reference(self, target: Target, table: Tensor) -> Rope:
        return Rotary(target, table)

    def probe(self, data: CaseData, rows: int, table: Tensor) -> Iterator[Call]:
        q = data.random(rows, 4 * self.head_size)
        k = data.random(rows, self.head_size)
        yield Call((q, k, data.integers(len(table), rows)), strided=True)

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        for size in (6, 80, 128):
            calls = [Call(_inputs(data, rows, 3 * size, size), strided=True) for rows in (1, 7, 33)]
            weights = {"table": random_table(data, size)}
            yield Case(f"heads of {size}", cls(head_size=size), weights, calls)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        call = Call(_inputs(data, 256, 2048, 512))
        return Case("256 rows", cls(head_size=128), {"table": random_table(data, 128)}, [call])


def random_table(data: CaseData, head_size: int) -> Tensor:
    angles = data.random(_TABLE_ROWS, head_size // 2, scale=3)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _inputs(data: CaseData, rows: int, q_width: int, k_width: int) -> tuple[Tensor, ...]:
    return data.random(rows, q_width), data.random(rows, k_width), data.integers(_TABLE_ROWS, rows)
