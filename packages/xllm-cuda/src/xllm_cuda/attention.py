"""Plans steps for the paged attention kernel, and launches it.

A step is cut into tiles, each some consecutive tokens of one sequence. Sequences with one new token
go to a decode launch, which uses split-KV (flash decoding) when there are too few tiles to fill the
GPU. The others go to a prefill launch, with tall tiles. The grids depend on the bucket alone, and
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
from xllm_cuda.kernels.rope import CacheWrite, Rotation, rotate_and_store

_MAX_HEAD_SIZE = 256
_MAX_QUERY_HEADS_PER_KV_HEAD = 32
_MAX_KV_SPLITS = 32
_MIN_DOT_SIZE = 16  # of each side of a `tl.dot`
_PLAN_WORDS_PER_TOKEN = 16  # more than its slot and its tiles take


def supports(spec: AttentionSpec) -> bool:
    return (
        spec.head_size <= _MAX_HEAD_SIZE
        and spec.head_size % 2 == 0
        and spec.heads <= _MAX_QUERY_HEADS_PER_KV_HEAD * spec.kv_heads
    )


def bucket_of(layout: BatchLayout) -> Bucket | None:
    """A step's bucket, whose variant bounds how many sequences decode and how many prefill."""
    tokens = padded_tokens(layout.tokens)
    if len(layout.pages) + _PLAN_WORDS_PER_TOKEN * tokens > PLAN_WORDS // 2:
        return None

    decodes = int(_is_decoding(layout).sum())
    prefills = layout.sequences - decodes
    if not prefills:
        return Bucket(tokens, (tokens, 0))
    max_decodes = power_above(decodes, 4, least=16) if decodes else 0
    max_prefills = power_above(prefills, 4, least=4)
    return Bucket(tokens, (max_decodes, max_prefills))


class Plan(NamedTuple):
    """A step's layout on the device. `kernels.attention` describes a table of tiles."""

    slots: Tensor
    decode_tiles: Tensor
    prefill_tiles: Tensor
    pages: Tensor


class PagedAttention:
    """Paged attention in Triton. A layer's cache is `[slots, 2, kv_heads, head_size]`."""

    def __init__(self, target: Target, spec: AttentionSpec, send: Sender, processors: int) -> None:
        self._target = target
        self._spec = spec
        self._send = send
        self._processors = processors
        self._group = spec.heads // spec.kv_heads
        self._block_head = power_above(spec.head_size, least=_MIN_DOT_SIZE)
        self.bytes_per_page = spec.page_values * target.dtype.itemsize

        # A program then needs at most the 99 KB of shared memory that every Ampere GPU has.
        head_bytes = self._block_head * target.dtype.itemsize
        self._prefill_rows = min(128, 32768 // head_bytes)
        self._decode_rows = power_above(self._group, least=_MIN_DOT_SIZE)
        self._block_keys = min(64, 16384 // head_bytes)

    def allocate(self, pages: int) -> list[Tensor]:
        spec = self._spec
        shape = (pages * spec.page_size, 2, spec.kv_heads, spec.head_size)
        return [
            torch.empty(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in range(spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        tokens_per_tile = self._prefill_rows // self._group
        decode_grid = prefill_grid = 0
        if bucket:
            decode_grid, max_prefills = bucket.variant
            if max_prefills:  # each may end in a tile that is not full
                prefill_grid = bucket.tokens // tokens_per_tile + max_prefills

        decoding = _is_decoding(layout)
        decode_tiles = _tiles(layout, decoding, 1, decode_grid)
        prefill_tiles = _tiles(layout, ~decoding, tokens_per_tile, prefill_grid)
        on_device = self._send(
            layout.slots, decode_tiles, prefill_tiles, layout.pages, persistent=bucket is not None
        )
        return Plan(*on_device)

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        plan: Plan,
        rotation: Rotation | None = None,
    ) -> tuple[Tensor, Tensor]:
        """With a `rotation`, RoPE is applied in the pass that writes the cache."""
        rotate_and_store(q, k, self._spec.head_size, rotation, CacheWrite(v, cache, plan.slots))

        out = q.new_empty(q.shape)
        if len(plan.decode_tiles):
            tiles = plan.decode_tiles
            splits = self._kv_splits(len(tiles))
            self._launch(layer, out, q, cache, plan.pages, tiles, self._decode_rows, splits)
        if len(plan.prefill_tiles):
            tiles = plan.prefill_tiles
            self._launch(layer, out, q, cache, plan.pages, tiles, self._prefill_rows, splits=1)
        return out, cache

    def _kv_splits(self, tiles: int) -> int:
        """Enough for about two programs on each multiprocessor."""
        programs = tiles * self._spec.kv_heads
        return min(power_above(2 * self._processors // programs), _MAX_KV_SPLITS)

    def _launch(
        self,
        layer: int,
        out: Tensor,
        q: Tensor,
        cache: Tensor,
        pages: Tensor,
        tiles: Tensor,
        block_rows: int,
        splits: int,
    ) -> None:
        spec = self._spec
        split_tiles = len(tiles) if splits > 1 else 1
        partial_size = self._block_head + kernels.PARTIAL_EXTRA.value
        partials = q.new_empty((split_tiles, spec.heads, splits, partial_size), dtype=torch.float32)
        shapes = {
            "HEADS": spec.heads,
            "HEAD_SIZE": spec.head_size,
            "BLOCK_HEAD": self._block_head,
            "SPLITS": splits,
        }
        kernels.attend[len(tiles), spec.kv_heads, splits](
            out=out,
            partials=partials,
            q=q,
            q_stride=q.stride(0),
            cache=cache,
            pages=pages,
            tiles=tiles,
            scale=spec.scale,
            **shapes,
            GROUP=self._group,
            PAGE_SIZE=spec.page_size,
            WINDOW=spec.windows[layer] or 0,
            SOFT_CAP=float(spec.soft_cap or 0),
            BLOCK_ROWS=block_rows,
            BLOCK_KEYS=self._block_keys,
            num_warps=8 if block_rows * self._block_head >= 128 * 128 else 4,
            num_stages=2,
        )
        if splits > 1:
            grid = (len(tiles), spec.heads)
            kernels.merge_splits[grid](out=out, partials=partials, tiles=tiles, **shapes)


def _is_decoding(layout: BatchLayout) -> NDArray[np.bool_]:
    """For each sequence, whether it has exactly one new token."""
    decoding: NDArray[np.bool_] = np.diff(layout.query_starts) == 1
    return decoding


def _tiles(
    layout: BatchLayout, chosen: NDArray[np.bool_], tokens_per_tile: int, min_tiles: int
) -> NDArray[np.int32]:
    """The table of tiles for the chosen sequences, the longest contexts first."""
    query_lengths = np.diff(layout.query_starts)
    tile_counts = (query_lengths + tokens_per_tile - 1) // tokens_per_tile * chosen
    first_tiles = np.cumsum(tile_counts) - tile_counts

    # From here on, arrays have an element for each tile.
    sequences = np.repeat(np.arange(layout.sequences), tile_counts)
    offsets = (np.arange(len(sequences)) - first_tiles[sequences]) * tokens_per_tile
    first_rows = layout.query_starts[sequences] + offsets
    token_counts = np.minimum(query_lengths[sequences] - offsets, tokens_per_tile)
    first_positions = layout.positions[first_rows]
    page_starts = layout.page_starts[sequences]
    used = np.stack([first_rows, token_counts, first_positions, page_starts], axis=1)

    table = np.zeros((max(len(used), min_tiles), kernels.TILE_FIELDS.value), np.int32)
    table[: len(used)] = used[np.argsort(-first_positions)]
    return table
