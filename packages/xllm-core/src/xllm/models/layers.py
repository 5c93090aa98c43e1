"""The usual attention and MLP."""

from typing import Protocol

import torch
from torch import Tensor, nn

from xllm.backend import Norm
from xllm.models.builder import Builder, activation_named
from xllm.models.design import Design
from xllm.models.rope import channel_order


class Context(Protocol):
    """One layer's way to the rotary embedding and the KV cache, in one step."""

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


def norm(design: Design, build: Builder, name: str, width: int | None = None) -> Norm:
    return build.norm(
        name, width or design.config.hidden_size, design.config.rms_norm_eps, design.norm_offset
    )


class SelfAttention(nn.Module):
    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        config, size = design.config, design.head_size
        q, kv = design.heads * size, design.kv_heads * size
        names = (
            {"qkv_proj": q + 2 * kv}
            if design.fused_qkv
            else {"q_proj": q, "k_proj": kv, "v_proj": kv}
        )
        turned = channel_order(
            config, size, design.heads + design.kv_heads, interleaved=design.rope_interleaved
        )
        order = (
            None
            if turned.equal(torch.arange(q + kv))
            else torch.cat([turned, torch.arange(q + kv, q + 2 * kv)])
        )
        self.sizes, self.head_size = [q, kv, kv], size
        self.qkv = build.linear(config.hidden_size, names, bias=design.qkv_bias, order=order)
        self.q_norm, self.k_norm = (
            norm(design, build, f"{x}_norm", size) if design.qk_norm else None for x in "qk"
        )
        self.out = build.linear(q, {"o_proj": config.hidden_size}, bias=design.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.qkv(x).split_with_sizes(self.sizes, dim=-1)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q.reshape(-1, self.head_size), None)[0].view(len(x), -1)
            k = self.k_norm(k.reshape(-1, self.head_size), None)[0].view(len(x), -1)
        return self.out(context.rotate_and_attend(q, k, v))


class Mlp(nn.Module):
    def __init__(self, design: Design, build: Builder, inner: int) -> None:
        super().__init__()
        width, bias = design.config.hidden_size, design.mlp_bias
        names = (
            {"gate_up_proj": 2 * inner}
            if design.fused_gate_up
            else {"gate_proj": inner, "up_proj": inner}
        )
        self.activation = build.backend.gated_activation(activation_named(design.activation))
        self.gate_up = build.linear(width, names, bias=bias)
        self.down = build.linear(inner, {"down_proj": width}, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


def dense_mlp(design: Design, build: Builder, layer: int) -> nn.Module:
    return Mlp(design, build.within("mlp"), design.config.intermediate_size)
