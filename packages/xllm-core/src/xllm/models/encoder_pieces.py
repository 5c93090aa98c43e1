"""Takes a long sequence through an encoder's layers in pieces, each of a bounded amount of work.

The sequence is cut into blocks of rows. Only attention looks beyond a block, so a layer first makes
the keys and values of all blocks, and then finishes one block after another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from attrs import define
from torch import Tensor

from xllm.backend import Capabilities, ceil_div, power_above
from xllm.backend.ops.packed_attention import PackedAttention
from xllm.models.encoder import PackedBatch

HOST_PIECE_FLOPS = 20e9
"""A tenth to a quarter of a second on two cores."""
DEVICE_PIECE_FLOPS = 4e12
LEAST_BLOCK_ROWS = 128
"""Fewer would spend their time on reading the weights and the keys."""


class Layer(Protocol):
    """An encoder's layer as two halves around its attention. See `EncoderLayer`."""

    @property
    def attention(self) -> PackedAttention: ...

    def before_attention(
        self, x: Tensor, residual: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...

    def after_attention(
        self, attended: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor | None]: ...


@define
class Block:
    """Consecutive rows of a sequence, between two layers. Their hidden state is `x + residual`."""

    x: Tensor
    residual: Tensor | None = None
    positions: Tensor | None = None
    """What the layers' RoPE takes, if they have any."""

    @property
    def hidden(self) -> Tensor:
        return self.x if self.residual is None else self.x + self.residual


class Cut(NamedTuple):
    """How a sequence is cut into blocks."""

    rows: int
    """With the padding at its end."""
    block_rows: int

    @property
    def blocks(self) -> list[slice]:
        firsts = range(0, self.rows, self.block_rows)
        return [slice(first, first + self.block_rows) for first in firsts]


def cut_into_blocks(rows: int, width: int, capabilities: Capabilities, unit: int = 1) -> Cut:
    """Even blocks of whole units of rows. Where each new shape compiles, there are few shapes."""
    units = ceil_div(rows, unit)
    if capabilities.static_shapes:
        units = power_above(units)
    rows = units * unit

    flops_per_row = 24 * width**2 + 4 * rows * width  # a usual layer's products, and attention
    budget = HOST_PIECE_FLOPS if capabilities.on_host else DEVICE_PIECE_FLOPS
    most_rows = max(int(budget / flops_per_row), LEAST_BLOCK_ROWS)
    blocks = ceil_div(rows, most_rows)
    if capabilities.static_shapes:
        blocks = power_above(blocks)
    return Cut(rows, ceil_div(units, blocks) * unit)


def through_layer(layer: Layer, blocks: Sequence[Block], batch: PackedBatch) -> Iterator[Tensor]:
    """Advance the blocks by one layer. Yields the latest tensor after each piece."""
    queries, keys, values = [], [], []
    for block in blocks:
        q, k, v, block.residual = layer.before_attention(block.x, block.residual, block.positions)
        queries.append(q)
        keys.append(k)
        values.append(v)
        yield q

    all_keys = _joined(keys)
    all_values = _joined(values)
    first_row = 0
    for block, q in zip(blocks, queries, strict=True):
        assert block.residual is not None
        attended = layer.attention(q, all_keys, all_values, batch.starts, batch.longest, first_row)
        block.x, block.residual = layer.after_attention(attended, block.residual)
        first_row += len(q)
        yield block.x


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
