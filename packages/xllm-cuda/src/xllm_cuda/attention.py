"""Plans steps for the paged attention kernel, and launches it.

Sequences with a few new tokens go to a decode launch, whose keys are split in proportion to their
contexts (flash decoding). The others go to a prefill launch, with tall tiles. The grids depend on
the bucket alone, and the tasks are read on the device, so one graph serves every context.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target, ceil_div, power_above
from xllm.backend.accelerator import PLAN_WORDS, Sender, padded_tokens
from xllm_cuda import tasks
from xllm_cuda.gpu import Gpu
from xllm_cuda.kernels import MIN_DOT_SIZE, Variants
from xllm_cuda.kernels import attention as kernels
from xllm_cuda.kernels.rope import CacheWrite, Rotation, rotate_and_store

_MAX_VALUE_SIZE = 512
_MAX_REST_SIZE = 64
_MAX_GRAPH_TOKENS = 1024  # a larger step takes longer than its launches do
_MAX_DECODE_TILES = 4  # for one sequence, which has several tokens if they are drafts
_UNBOUNDED = 1 << 30


def supports(spec: AttentionSpec) -> bool:
    if spec.latent_size:
        rest = spec.head_size - spec.latent_size
        return spec.latent_size <= _MAX_VALUE_SIZE and rest <= _MAX_REST_SIZE
    return spec.head_size <= _MAX_VALUE_SIZE and spec.head_size % 2 == 0


def bucket_of(layout: BatchLayout) -> Bucket | None:
    """A step's bucket, whose variant says whether any sequence has several new tokens."""
    tokens = padded_tokens(layout.tokens)
    if tokens > _MAX_GRAPH_TOKENS or len(layout.pages) > PLAN_WORDS // 2:
        return None
    return Bucket(tokens, (int(layout.tokens > layout.sequences),))


class Plan(NamedTuple):
    """A step's layout on the device."""

    slots: Tensor
    last_keys: Tensor
    """Empty unless the attention is bidirectional."""
    tokens: Tensor
    """Empty unless it is sparse. Then it is the table of `kernels.indexer`."""
    decode_tasks: Tensor
    merges: Tensor
    prefill_tasks: Tensor
    pages: Tensor


class _Tile(NamedTuple):
    """A program's queries, the keys that it takes at once, and the means that it has."""

    rows: int
    keys: int
    warps: int
    stages: int
    """The loop's stages are shared between the loads of page numbers and of the pages."""


def _tiles(gpu: Gpu, dtype: torch.dtype, block_value: int, is_latent: bool) -> tuple[_Tile, _Tile]:
    """For decoding and for prefill."""
    if dtype == torch.float32:
        only = _Tile(rows=16, keys=16, warps=8 if is_latent else 4, stages=1)
        return only, only
    deep = 5 if gpu.is_hopper_class else 3
    widest = _Tile(16, 32 if is_latent else 16, 8, 5)  # a latent key is its own value
    return {
        64: (_Tile(16, 64, 4, 5), _Tile(128, 64, 8, 5)),
        128: (_Tile(16, 64, 4, 5), _Tile(128, 64 if gpu.is_hopper_class else 32, 8, 5)),
        256: (_Tile(16, 32, 4, 5), _Tile(64, 32, 8, deep)),
        512: (widest, widest),
    }[block_value]


class PagedAttention:
    """Paged attention in Triton.

    A layer's cache is `[slots, 2, kv_heads, head_size]`, and for latent attention has a 1 there.
    """

    def __init__(self, gpu: Gpu, target: Target, spec: AttentionSpec, send: Sender) -> None:
        self.spec = spec
        self.bytes_per_page = spec.page_values * target.dtype.itemsize
        self._target = target
        self._send = send
        self._group = spec.heads // spec.kv_heads
        self._block_value = power_above(spec.value_size, least=kernels.MERGE_CHANNELS.value)
        self._no_sinks = torch.full((spec.heads,), -torch.inf, device=target.device)

        self._decode, self._prefill = _tiles(
            gpu, target.dtype, self._block_value, bool(spec.latent_size)
        )
        self._most_decode_tokens = _MAX_DECODE_TILES * self._tokens_in(self._decode)
        tilings = {tile: self._constants(tile) for tile in (self._decode, self._prefill)}
        if target.batch_invariant:  # one compiled kernel for every row, and no splits
            self._most_decode_tokens = 0
            tilings = {self._prefill: tilings[self._prefill]}
        self._variants = Variants(kernels.attend, tilings)
        self._shares = ceil_div(gpu.full_grid, self._programs_per_task(self._decode))

    def allocate(self, pages: int) -> list[Any]:
        spec = self.spec
        vectors = 1 if spec.latent_size else 2
        shape = (pages * spec.page_size, vectors, spec.kv_heads, spec.head_size)
        return [
            torch.empty(shape, dtype=self._target.dtype, device=self._target.device)
            for _ in range(spec.layers)
        ]

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Plan:
        return self.plan_for(np.ones(layout.sequences, np.bool_), layout, bucket)

    def plan_for(
        self,
        chosen: NDArray[np.bool_],
        layout: BatchLayout,
        bucket: Bucket | None,
        tokens: NDArray[np.int32] | None = None,
    ) -> Plan:
        """A plan that stores every row, and attends for the chosen sequences."""
        most_decodes, most_merges, most_prefills = self._table_sizes(bucket)
        decoding = np.diff(layout.query_starts) <= self._most_decode_tokens

        short = tasks.tiles_of(layout, chosen & decoding, self._tokens_in(self._decode))
        splits = tasks.split_counts(short, self.spec.widest_window or _UNBOUNDED, self._shares)
        tall = tasks.tiles_of(layout, chosen & ~decoding, self._tokens_in(self._prefill))
        on_device = self._send(
            layout.slots,
            layout.last_visible() if self.spec.bidirectional else layout.positions[:0],
            layout.positions[:0] if tokens is None else tokens,
            tasks.task_table(short, splits, most_decodes),
            tasks.merge_table(short, splits, most_merges),
            tasks.task_table(tall, np.ones_like(tall.first_rows), most_prefills),
            layout.pages,
            persistent=bucket is not None,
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
        sinks: Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> tuple[Tensor, Tensor]:
        """With a `rotation`, RoPE is applied in the pass that writes the cache."""
        spec = self.spec
        if spec.latent_size:
            cache.flatten(1)[plan.slots] = k
        else:
            rotate_and_store(q, k, spec.head_size, rotation, CacheWrite(v, cache, plan.slots))
        return self._launch(layer, q, cache, plan, sinks, chosen=plan.slots[:0, None]), cache

    def _launch(
        self, layer: int, q: Tensor, cache: Tensor, plan: Plan, sinks: Tensor | None, chosen: Tensor
    ) -> Tensor:
        spec = self.spec
        # A split tile has at least two tasks, so those are at most twice as many as are added.
        out = q.new_empty(len(q), spec.heads * spec.value_size)
        split_tokens = 2 * self._shares * self._tokens_in(self._decode)
        partial_size = self._block_value + kernels.PARTIAL_EXTRA.value
        partials = q.new_empty((split_tokens, spec.heads, partial_size), dtype=torch.float32)

        window = spec.windows[layer] or _UNBOUNDED
        for tile, table in (self._decode, plan.decode_tasks), (self._prefill, plan.prefill_tasks):
            if len(table):
                self._variants.launch(
                    tile,
                    (len(table) * self._programs_per_task(tile),),
                    out=out,
                    partials=partials,
                    q=q,
                    q_stride=q.stride(0),
                    cache=cache,
                    pages=plan.pages,
                    last_keys=plan.last_keys,
                    chosen=chosen,
                    top_k=chosen.shape[1],
                    tasks=table,
                    sinks=self._no_sinks if sinks is None else sinks,
                    scale=float(spec.scale),
                    soft_cap=float(spec.soft_cap or 0),
                    window=window,
                    chunk=window if spec.chunked else _UNBOUNDED,
                    kv_heads=spec.kv_heads,
                    group=self._group,
                )
        self._merge(out, partials, plan.merges)
        return out

    def _merge(self, out: Tensor, partials: Tensor, merges: Tensor) -> None:
        spec = self.spec
        channel_blocks = ceil_div(spec.value_size, kernels.MERGE_CHANNELS.value)
        kernels.merge_splits[len(merges), spec.heads, channel_blocks](
            out=out,
            partials=partials,
            merges=merges,
            tokens_per_task=self._tokens_in(self._decode),
            VALUE_SIZE=spec.value_size,
            BLOCK_VALUE=self._block_value,
        )

    def _table_sizes(self, bucket: Bucket | None) -> tuple[int, int, int]:
        """The most decode tasks, merges and prefill tasks that a step of the bucket can have."""
        if bucket is None:
            return 0, 0, 0
        tokens = bucket.tokens
        if not self._most_decode_tokens:
            return 0, 0, tokens

        [is_mixed] = bucket.variant
        tokens_per_tile = self._tokens_in(self._decode) if is_mixed else 1
        merges = min(tokens, self._shares * tokens_per_tile)
        prompts = tokens // (self._most_decode_tokens + 1) if is_mixed else 0
        full_tiles = tokens // self._tokens_in(self._prefill) if prompts else 0
        return tokens + self._shares, merges, full_tiles + prompts

    def _tokens_in(self, tile: _Tile) -> int:
        return max(tile.rows // self._group, 1)

    def _programs_per_task(self, tile: _Tile) -> int:
        return self.spec.kv_heads * ceil_div(self._group, tile.rows)

    def _constants(self, tile: _Tile) -> dict[str, int]:
        spec = self.spec
        return {
            "HEAD_SIZE": spec.head_size,
            "VALUE_SIZE": spec.value_size,
            "LATENT": bool(spec.latent_size),
            "BIDIRECTIONAL": spec.bidirectional,
            "SPARSE": bool(spec.indexer),
            "PAGE_SIZE": spec.page_size,
            "BLOCK_VALUE": self._block_value,
            "BLOCK_REST": power_above(spec.head_size - spec.value_size, least=MIN_DOT_SIZE),
            "BLOCK_KEYS": tile.keys,
            "BLOCK_ROWS": tile.rows,
            "SPLIT_KV": tile == self._decode,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }
