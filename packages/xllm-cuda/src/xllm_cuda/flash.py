"""Attention that gives long prompts to torch's variable-length flash attention.

That kernel reads pages only if they hold 256 tokens, so a prompt's keys are gathered first. Steps
in graphs, and sequences whose context is much longer than their new tokens, stay with Triton.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from xllm.backend import AttentionSpec, BatchLayout, Bucket, Target
from xllm_cuda.attention import PagedAttention, Plan
from xllm_cuda.kernels.rope import Rotation
from xllm_cuda.tasks import expand

_MIN_PROMPT_TOKENS = 256
_MAX_KEYS_PER_TOKEN = 4  # bounds the gathered keys by a multiple of the step
_HEAD_SIZES = range(8, 257, 8)


def flash_fits(target: Target, spec: AttentionSpec) -> bool:
    has_own_mask = spec.chunked or spec.bidirectional
    is_plain = not (spec.latent_size or spec.soft_cap or spec.sinks or has_own_mask)
    return is_plain and spec.head_size in _HEAD_SIZES and target.dtype.itemsize == 2


class _Prompts(NamedTuple):
    """The sequences that go to flash attention, packed without the others."""

    rows: Tensor
    key_slots: Tensor
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int


class _FlashPlan(NamedTuple):
    paged: Plan
    prompts: _Prompts | None


class FlashPrefill(PagedAttention):
    """`PagedAttention`, but for the long prompts of eager steps."""

    def plan(self, layout: BatchLayout, bucket: Bucket | None) -> Any:
        lengths = np.diff(layout.query_starts)
        chosen = lengths >= _MIN_PROMPT_TOKENS
        chosen &= layout.context_lengths <= _MAX_KEYS_PER_TOKEN * lengths
        if bucket or not chosen.any():
            return _FlashPlan(super().plan(layout, bucket), None)

        query_counts = lengths * chosen
        key_counts = layout.context_lengths * chosen
        sequences, positions = expand(key_counts)
        page_numbers, offsets = np.divmod(positions, self.spec.page_size)
        pages = layout.pages[layout.page_starts[sequences] + page_numbers]
        arrays = (
            np.flatnonzero(np.repeat(chosen, lengths)),
            pages * self.spec.page_size + offsets,
            np.cumsum([0, *query_counts[chosen]]),
            np.cumsum([0, *key_counts[chosen]]),
        )
        rows, slots, query_starts, key_starts = self._send(*(a.astype(np.int32) for a in arrays))
        most = int(query_counts.max()), int(key_counts.max())
        prompts = _Prompts(rows.long(), slots, query_starts, key_starts, *most)
        return _FlashPlan(self.plan_for(~chosen, layout, None), prompts)

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensor,
        plan: Any,
        sinks: Tensor | None = None,
        rotation: Rotation | None = None,
    ) -> tuple[Tensor, Tensor]:
        out, cache = super().attend(layer, q, k, v, cache, plan.paged, sinks, rotation)
        if prompts := plan.prompts:
            out.index_copy_(0, prompts.rows, self._flash(layer, q, cache, prompts))
        return out, cache

    def _flash(self, layer: int, q: Tensor, cache: Tensor, prompts: _Prompts) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # which an older torch lacks

        spec = self.spec
        window = spec.windows[layer]
        keys, values = cache.index_select(0, prompts.key_slots).unbind(1)
        out = varlen_attn(
            q.index_select(0, prompts.rows).view(-1, spec.heads, spec.head_size),
            keys,
            values,
            prompts.query_starts,
            prompts.key_starts,
            prompts.most_queries,
            prompts.most_keys,
            scale=spec.scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
        )
        assert isinstance(out, Tensor)
        return out.flatten(1)
