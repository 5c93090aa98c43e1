"""Tensor and expert parallelism: which part of a weight each rank holds.

A layer declares it where it builds the weight, by giving the `Builder` a `Split` for a size:

| Declaration | Meaning |
|---|---|
| A `Split` for outputs | Column-parallel: each rank computes its own outputs |
| A `Split` for inputs | Row-parallel: each rank computes a term, and the terms are summed |
| A `Split` for the number of experts | Expert-parallel |
| Plain integers | Replicated: each rank has the whole weight, and computes the whole result |
"""

from typing import NamedTuple, cast

import torch
from attrs import frozen
from torch import Tensor

from xllm.backend import Collectives, Embedding, Linear, ceil_div
from xllm.errors import ConfigError

_QUANTIZATION_GROUPS = (128, 32)  # the usual sizes, which a cut should leave whole


def share(length: int, index: int, count: int, units: tuple[int, ...] = ()) -> range:
    """One of `count` nearly equal parts of `range(length)`.

    Cuts fall on multiples of the first of `units` that leaves the parts within a tenth of equal.
    """
    fitting = (
        unit for unit in units if length % (unit * count) == 0 or length >= 10 * unit * count
    )
    unit = next(fitting, 1)
    blocks = ceil_div(length, unit)
    start = (blocks * index // count) * unit
    stop = (blocks * (index + 1) // count) * unit
    return range(start, min(stop, length))


def group_of(index: int, count: int, groups: int) -> tuple[int, int, int]:
    """With `count` members shared out among groups: one's group, its index there, and the size."""
    shares = [share(count, group, groups) for group in range(groups)]
    group = next(group for group, members in enumerate(shares) if index in members)
    return group, index - shares[group].start, len(shares[group])


@frozen
class Split:
    """An axis of a weight, and the ranges of it that this rank holds. `len` is their total."""

    length: int
    held: tuple[range, ...]

    def __len__(self) -> int:
        return sum(len(run) for run in self.held)

    def __mul__(self, size: int) -> "Split":
        """From heads to their channels."""
        held = tuple(range(run.start * size, run.stop * size) for run in self.held)
        return Split(self.length * size, held)

    def __add__(self, other: "Split") -> "Split":
        """Two matrices that a checkpoint has fused, one below the other."""
        offset = self.length
        shifted = tuple(range(offset + run.start, offset + run.stop) for run in other.held)
        return Split(self.length + other.length, self.held + shifted)

    def __floordiv__(self, count: int) -> "Split":
        """One of so many like matrices that were added up."""
        return Split(self.length // count, self.held[: len(self.held) // count])


Size = int | Split
"""The length of an axis: whole on every rank, or split among them."""


def whole_size(size: Size) -> int:
    return size.length if isinstance(size, Split) else size


def held_size(size: Size) -> int:
    return len(size) if isinstance(size, Split) else size


def held_ranges(size: Size) -> tuple[range, ...]:
    is_cut = isinstance(size, Split) and len(size) < size.length
    return cast(Split, size).held if is_cut else (range(whole_size(size)),)


def held_part(tensor: Tensor, rows: Size) -> Tensor:
    """The rows of a whole tensor that this rank holds."""
    return torch.cat([tensor[run.start : run.stop] for run in held_ranges(rows)])


class Shard(NamedTuple):
    """One rank's position among those that run a model, and so its part of each axis."""

    rank: int = 0
    size: int = 1
    ep_size: int = 1
    """The experts are shared out among so many groups of ranks. A group splits each as an MLP."""

    def heads(self, heads: int, kv_heads: int) -> tuple[Split, Split]:
        """The query heads and the KV heads. With more ranks than KV heads, those are repeated."""
        if self.size > heads:
            raise ConfigError(
                f"tp_size is {self.size}, but the model has only {heads} attention heads"
            )

        per_kv_head = heads // kv_heads
        if kv_heads >= self.size:
            keys = share(kv_heads, self.rank, self.size)
            queries = range(keys.start * per_kv_head, keys.stop * per_kv_head)
        else:
            kv_head, index, sharers = group_of(self.rank, self.size, kv_heads)
            keys = range(kv_head, kv_head + 1)
            own = share(per_kv_head, index, sharers)
            first = kv_head * per_kv_head
            queries = range(first + own.start, first + own.stop)
        return Split(heads, (queries,)), Split(kv_heads, (keys,))

    def channels(self, width: int) -> Split:
        """The inner channels of an MLP."""
        return Split(width, (share(width, self.rank, self.size, _QUANTIZATION_GROUPS),))

    def experts(self, count: int, width: int) -> tuple[Split, Split]:
        """The experts, and the inner channels of each."""
        if self.ep_size > count:
            raise ConfigError(f"ep_size is {self.ep_size}, but the model has only {count} experts")

        group_size = self.size // self.ep_size
        group, index = divmod(self.rank, group_size)
        experts = Split(count, (share(count, group, self.ep_size),))
        return experts, Shard(index, group_size).channels(width)

    def vocabulary(self, size: int) -> Split:
        return Split(size, (share(size, self.rank, self.size),))


@frozen
class RowParallel:
    """A projection of this rank's inputs, summed over the ranks."""

    term: Linear
    collectives: Collectives

    def __call__(self, x: Tensor) -> Tensor:
        return self.collectives.sum(self.term(x))


class VocabParallel:
    """An embedding or a head of which this rank has some rows."""

    def __init__(
        self, rows: Embedding, vocab_size: int, shard: Shard, collectives: Collectives
    ) -> None:
        shares = [share(vocab_size, rank, shard.size) for rank in range(shard.size)]
        self._rows = rows
        self._collectives = collectives
        self._own = shares[shard.rank]
        self._widths = [len(tokens) for tokens in shares]

    def __call__(self, x: Tensor) -> Tensor:
        return self._collectives.gather(self._rows(x), self._widths)

    def lookup(self, tokens: Tensor) -> Tensor:
        return self._collectives.look_up(self._rows, tokens, self._own)
