"""Bidirectional attention over packed sequences, with no padding between them and no cache."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Protocol

import torch
from attrs import evolve, frozen
from torch import Tensor, nn

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec

_QUERIES_AT_ONCE = 256  # bounds the score matrix
_ALL = slice(0, None)


class PackedAttention(Protocol):
    """An encoder's attention: each row sees the rows of its own sequence, before and after it."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, first_query: int = 0, /
    ) -> Tensor:
        """`[len(q), heads * head_size]`. `q` may be only some of the rows, from `first_query` on.

        `starts` is int32 and contiguous: each sequence's first row, from 0, and then the end of the
        last. A sequence may be empty. Rows from that end on are padding: they must be finite, and
        their result is zero. No sequence has more than `longest` rows, which is at least 1.
        """


class MaskedAttention(nn.Module):
    """The reference's `PackedAttention`. A block of queries meets every key within its reach."""

    def __init__(self, target: Target, spec: "PackedAttentionSpec", bias: Tensor | None) -> None:
        super().__init__()
        self.spec = spec
        self.bias = None if bias is None else nn.Buffer(bias.to(target.device, copy=True))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, first_query: int = 0
    ) -> Tensor:
        reach = self.spec.reach(longest)
        key_rows = torch.arange(len(k), device=starts.device)
        query_rows = key_rows[first_query : first_query + len(q)]

        blocks = []
        for first in range(0, len(q), _QUERIES_AT_ONCE):
            own = slice(first, first + _QUERIES_AT_ONCE)
            seen = slice(max(first_query + first - reach, 0), first_query + own.stop + reach)
            distances = key_rows[None, seen] - query_rows[own, None]
            is_visible = _in_one_sequence(query_rows[own], key_rows[seen], starts)
            is_visible = is_visible & (distances.abs() <= reach)
            blocks.append(self._attend(q[own], k[seen], v[seen], distances, is_visible))

        out = torch.cat(blocks).to(q.dtype)
        return out.masked_fill(query_rows[:, None] >= starts[-1:], 0)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, distances: Tensor, is_visible: Tensor
    ) -> Tensor:
        spec = self.spec
        queries = q.float().reshape(len(q), spec.kv_heads, -1, spec.head_size)
        keys = k.float().reshape(len(k), spec.kv_heads, spec.head_size)
        values = v.float().reshape(len(v), spec.kv_heads, spec.head_size)

        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * spec.scale
        if self.bias is not None:
            farthest = self.bias.shape[1] // 2
            columns = distances.clamp(-farthest, farthest) + farthest
            scores = scores + self.bias[:, columns].reshape(scores.shape)

        weights = scores.masked_fill(~is_visible, -torch.inf).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


def _in_one_sequence(query_rows: Tensor, key_rows: Tensor, starts: Tensor) -> Tensor:
    """`[queries, keys]`. The padding counts as one more sequence."""
    query_sequences = (query_rows[:, None] >= starts).sum(1)
    key_sequences = (key_rows[:, None] >= starts).sum(1)
    return query_sequences[:, None] == key_sequences


@frozen(kw_only=True)
class PackedAttentionSpec(OpSpec[PackedAttention]):
    """Packed attention, with heads of any size.

    Its weight `bias` is `None`, or a float32 `[heads, 2 * farthest + 1]` that is added to the
    scaled scores. The column is `farthest + key - query`; greater distances take the nearest one.
    """

    name = "packed_attention"

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    """A query sees so many keys on each side of its own."""

    def reach(self, longest: int) -> int:
        """The greatest distance between a query and a key that it sees."""
        return longest - 1 if self.window is None else min(self.window, longest - 1)

    def reference(self, target: Target, bias: Tensor | None = None) -> PackedAttention:
        return MaskedAttention(target, self, bias)

    def probe(self, data: CaseData, rows: int, bias: Tensor | None = None) -> Iterator[Call]:
        yield self._call(data, [rows // 3, rows - rows // 3])

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        plain = cls(heads=2, kv_heads=2, head_size=32, scale=0.2)
        variants = [
            ("heads of 32", plain, None),
            ("shared heads of 72", evolve(plain, heads=4, head_size=72, scale=0.1), None),
            ("a window", evolve(plain, window=20), None),
            ("a bias", plain, data.random(2, 2 * 25 + 1)),
        ]
        for name, spec, bias in variants:
            calls = [
                spec._call(data, [1]),
                spec._call(data, [7, 0, 1, 290, 33, 0], padding=3),
                spec._call(data, [40, 70, 9], queries=slice(50, 113)),
            ]
            yield Case(name, spec, {"bias": bias}, calls, multiplies=True)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        spec = cls(heads=12, kv_heads=12, head_size=64, scale=0.125)
        return Case("4 sequences of 256", spec, {"bias": None}, [spec._call(data, [256] * 4)])

    def _call(
        self, data: CaseData, lengths: list[int], padding: int = 0, queries: slice = _ALL
    ) -> Call:
        rows = sum(lengths) + padding
        q = data.random(rows, self.heads * self.head_size)
        k = data.random(rows, self.kv_heads * self.head_size)
        v = data.random(rows, self.kv_heads * self.head_size)
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return Call((q[queries], k, v, starts, max(lengths), queries.start), strided=True)
