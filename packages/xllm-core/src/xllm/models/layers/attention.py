"""Grouped-query attention."""

import torch
from torch import Tensor, nn

from xllm.backend import Norm
from xllm.models.builder import Builder
from xllm.models.layers.context import Context
from xllm.models.layers.norm import rms_norm
from xllm.models.rope import channel_order
from xllm.models.spec import Design


class SelfAttention(nn.Module):
    """Grouped-query attention, with an optional norm on each query and key head."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        width = design.config.hidden_size
        heads, kv_heads = build.shard.heads(design.heads, design.kv_heads)
        q = heads * design.head_size
        kv = kv_heads * design.head_size
        self.head_size = design.head_size
        self.sizes = [len(q), len(kv), len(kv)]

        projections = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        if design.fused_qkv:
            projections = {"qkv_proj": q + kv + kv}
        order = _qkv_order(design, len(heads), len(kv_heads))
        self.qkv = build.linear(width, projections, bias=design.qkv_bias, order=order)

        self.qk_norm = design.qk_norm
        if design.qk_norm:
            self.q_norm = rms_norm(design, build, "q_norm", design.head_size)
            self.k_norm = rms_norm(design, build, "k_norm", design.head_size)

        self.out = build.linear(q, {"o_proj": width}, bias=design.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        if self.qk_norm:
            q = self._each_head(self.q_norm, q)
            k = self._each_head(self.k_norm, k)
        return self.out(context.rotate_and_attend(q, k, v))

    def _each_head(self, norm: Norm, x: Tensor) -> Tensor:
        normed, _ = norm(x.reshape(-1, self.head_size), None)
        return normed.view(len(x), -1)


def _qkv_order(design: Design, heads: int, kv_heads: int) -> Tensor | None:
    """The rows of the fused projection as RoPE wants them, or `None` if they are so already."""
    size = design.head_size
    stored = torch.arange((heads + 2 * kv_heads) * size)
    rotated = channel_order(
        design.config, size, heads + kv_heads, interleaved=design.rope_interleaved
    )
    order = torch.cat([rotated, stored[len(rotated) :]])
    return None if order.equal(stored) else order
