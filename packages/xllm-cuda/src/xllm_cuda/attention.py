"""Plans steps for the attention kernel, and launches it.

A step is cut into tiles, each some consecutive tokens of one sequence. Sequences with one new token
go to a launch with short tiles, whose keys are split over programs when there are too few tiles to
fill the GPU. The others go to a launch with tall tiles. The grids depend on the bucket alone, and
all lengths are read on the device, so mixed steps replay as graphs too.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm.backend.accelerator import PLAN_WORDS, Sender, padded_tokens, power_above
from xllm_cuda.kernels import attention as kernels
from xllm_cuda.kernels.rope import rotate_and_store

MAX_HEAD_SIZE = 256
MAX_GROUP = 32
_MAX_SPLITS = 32


def bucket_of(layout: BatchLayout) -> Bucket | None:
    """The variant bounds how many sequences have one new token, and how many have more."""
    tokens, single = padded_tokens(layout.tokens), int((np.diff(layout.query_starts) == 1).sum())
    if len(layout.pages) + 16 * tokens > PLAN_WORDS // 2:
        return None
    if single == layout.sequences:
        return Bucket(tokens, (tokens, 0))
    return Bucket(
        tokens,
        (
            single and power_above(single, 4, least=16),
            power_above(layout.sequences - single, 4, least=4),
        ),
    )


class Plan(NamedTuple):
    slots: Tensor
    short_tiles: Tensor
    """A row for each: its first row of the batch, its tokens (0 if unused), their first position, its first page."""
    tall_tiles: Tensor
    pages: Tensor


class PagedAttention:
    """A layer's cache is `[slots, 2, kv_heads, head_size]`."""

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender, processors: int) -> None:
        self._target, self._spec, self._send, self._processors = target, spec, send, processors
        self._group, self._channels = (
            spec.heads // spec.kv_heads,
            power_above(spec.head_size, least=16),
        )
        # Sized so that a program needs at most the 99 KB of shared memory that every Ampere GPU has.
        row_bytes = self._channels * target.dtype.itemsize
        self._tall = min(128, 32768 // row_bytes)
        self._keys = min(64, 16384 // row_bytes)
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

    def allocate(self, pages: int) -> list[Tensor]:
        shape = (pages * self._spec.page_size, 2, self._spec.kv_heads, self._spec.head_size)
        return [
            torch.empty(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in self._spec.windows
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        single, span = np.diff(layout.query_starts) == 1, self._tall // self._group
        short, tall = bucket.variant if bucket else (0, 0)
        most_tall = tall and bucket and tall + bucket.tokens // span
        tiles = _tiles(layout, single, 1, short), _tiles(layout, ~single, span, most_tall or 0)
        return Plan(*self._send(layout.slots, *tiles, layout.pages, persistent=bucket is not None))

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        plan: Plan,
        rope: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        rotate_and_store(q, k, self._spec.head_size, rope, (v, cache, plan.slots))
        out = q.new_empty(q.shape)
        if count := len(plan.short_tiles):
            splits = min(
                power_above(2 * self._processors // (count * self._spec.kv_heads)), _MAX_SPLITS
            )
            self._launch(
                layer,
                out,
                q,
                cache,
                plan.pages,
                plan.short_tiles,
                power_above(self._group, least=16),
                splits,
            )
        if len(plan.tall_tiles):
            self._launch(layer, out, q, cache, plan.pages, plan.tall_tiles, self._tall, 1)
        return out, cache

    def _launch(
        self,
        layer: int,
        out: Tensor,
        q: Tensor,
        cache: Tensor,
        pages: Tensor,
        tiles: Tensor,
        rows: int,
        splits: int,
    ) -> None:
        spec = self._spec
        partial = q.new_empty(
            (len(tiles) if splits > 1 else 1, spec.heads, splits, self._channels + 4),
            dtype=torch.float32,
        )
        shape = {
            "HEADS": spec.heads,
            "SIZE": spec.head_size,
            "CHANNELS": self._channels,
            "SPLITS": splits,
        }
        kernels.attend[len(tiles), spec.kv_heads, splits](
            *(out, partial, q, q.stride(0), cache, pages, tiles, spec.scale),
            **shape,
            GROUP=self._group,
            PAGE=spec.page_size,
            WINDOW=spec.windows[layer] or 0,
            CAP=float(spec.soft_cap or 0),
            ROWS=rows,
            KEYS=self._keys,
            num_warps=8 if rows * self._channels >= 128 * 128 else 4,
            num_stages=2,
        )
        if splits > 1:
            kernels.merge[len(tiles), spec.heads](out, partial, tiles, **shape)


def _tiles(
    layout: BatchLayout, chosen: NDArray[np.bool_], span: int, least: int
) -> NDArray[np.int32]:
    """Cut the chosen sequences into tiles of at most `span` tokens, the longest contexts first."""
    counts = np.diff(layout.query_starts)
    pieces = -(-counts // span) * chosen
    sequence = np.repeat(np.arange(len(counts)), pieces)
    done = (np.arange(len(sequence)) - (np.cumsum(pieces) - pieces)[sequence]) * span
    first = layout.query_starts[sequence] + done
    columns = (
        first,
        np.minimum(counts[sequence] - done, span),
        layout.positions[first],
        layout.page_starts[sequence],
    )
    tiles = np.zeros((max(len(sequence), least), 4), np.int32)
    tiles[: len(sequence)] = np.stack(columns, axis=1)[np.argsort(-columns[2])]
    return tiles
