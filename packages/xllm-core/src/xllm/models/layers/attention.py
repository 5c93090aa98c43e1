"""Grouped-query attention."""

import torch
from torch import Tensor, nn

from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.models.builder import Builder, Size
from xllm.models.layers.context import Context
from xllm.models.layers.norm import qk_norm, rms_norm
from xllm.models.rope import channel_order
from xllm.models.spec import Design


class SelfAttention(nn.Module):
    """Grouped-query attention, optionally with norms on queries and keys, and an output gate."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder, inputs: int | None = None) -> None:
        """`inputs` is the width of its input, if that is not the hidden state's."""
        super().__init__()
        width = design.config.hidden_size
        heads, kv_heads = build.shard.heads(design.heads, design.kv_heads)
        q = heads * design.head_size
        kv = kv_heads * design.head_size
        self.sizes = [len(q), len(kv), len(kv)]

        self.output_gate = None
        if design.output_gate:
            self.output_gate = build.backend.make(GateSpec(function="sigmoid"))
            self.sizes.append(len(q))

        projections = {"q_proj": q * 2 if design.output_gate else q, "k_proj": kv, "v_proj": kv}
        if design.fused_qkv:
            projections = {"qkv_proj": q + kv + kv}
        order = _qkv_order(design, len(heads), len(kv_heads))
        self.qkv = build.linear(inputs or width, projections, bias=design.qkv_bias, order=order)

        self.qk_norm = None
        if design.qk_norm:
            self.qk_norm = qk_norm(design, build, _head_order(design, heads=1))

        self.out = build.linear(q, {"o_proj": width}, bias=design.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v, *gate = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        if self.qk_norm is not None:
            q, k = self.qk_norm(q, k)

        mixed = self.attend(q, k, v, context)
        if self.output_gate:
            mixed = self.output_gate(gate[0], mixed)
        return self.out(mixed)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return context.rotate_and_attend(q, k, v)


class TemperedAttention(SelfAttention):
    """Attention that sharpens in a long context. A subclass says by how much."""

    def __init__(self, design: Design, build: Builder, spec: QueryTemperatureSpec) -> None:
        super().__init__(design, build)
        self.temperature = build.backend.make(spec)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return context.rotate_and_attend(self.temperature(q, context.step.positions), k, v)


class WideNormAttention(nn.Module):
    """Attention with one norm across all query heads, and one across all key heads.

    So every rank projects all queries and keys, and then keeps those of its own heads.
    """

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        width = design.config.hidden_size
        heads, kv_heads = build.shard.heads(design.heads, design.kv_heads)
        q = heads * design.head_size
        kv = kv_heads * design.head_size
        self.sizes = [q.length, kv.length, len(kv)]
        [self.own_q] = q.held
        [self.own_k] = kv.held

        projections: dict[str, Size] = {"q_proj": q.length, "k_proj": kv.length, "v_proj": kv}
        order = torch.arange(sum(self.sizes))
        order[: q.length + kv.length] = _head_order(design, design.heads + design.kv_heads)
        self.qkv = build.linear(width, projections, bias=design.qkv_bias, order=order)

        self.q_norm = rms_norm(design, build, "q_norm", q.length, order[: q.length])
        self.k_norm = rms_norm(design, build, "k_norm", kv.length, order[: kv.length])
        self.out = build.linear(q, {"o_proj": width}, bias=design.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        q, _ = self.q_norm(q, None)
        k, _ = self.k_norm(k, None)

        q = q.narrow(1, self.own_q.start, len(self.own_q))
        k = k.narrow(1, self.own_k.start, len(self.own_k))
        return self.out(context.rotate_and_attend(q, k, v))


def _qkv_order(design: Design, heads: int, kv_heads: int) -> Tensor | None:
    """The fused projection's rows as q, k, v and any gate, or `None` if they are so already."""
    size = design.head_size
    per_head = 2 * size if design.output_gate else size
    stored = torch.arange(heads * per_head + 2 * kv_heads * size)
    of_heads = stored[: heads * per_head].view(heads, per_head)
    order = torch.cat(
        [of_heads[:, :size].flatten(), stored[heads * per_head :], of_heads[:, size:].flatten()]
    )

    rotated = _head_order(design, heads + kv_heads)
    order[: len(rotated)] = order[rotated]
    return None if order.equal(stored) else order


def _head_order(design: Design, heads: int) -> Tensor:
    """Of the channels of so many heads, as RoPE wants them."""
    interleaved = design.rope_interleaved
    return channel_order(design.config, design.head_size, heads, interleaved=interleaved)
