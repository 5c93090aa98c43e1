"""DeepSeek's multi-head latent attention (MLA), with weight absorption.

Each query is projected into the latent space and each result out of it, so only the compressed
vectors are cached. What is left between is plain attention with one KV head, whose key is the
latent vector with its rotary part, and whose value is the latent vector.
"""

import torch
from torch import Tensor, nn

from xllm.models.builder import Builder
from xllm.models.layers.context import Context
from xllm.models.rope import channel_order
from xllm.models.spec import Design

_EPS = 1e-6


class LatentAttention(nn.Module):
    """Latent attention. Every rank computes the latent vector, and has some of the heads."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        config = design.config
        width = config.hidden_size
        bias = design.qkv_bias
        heads, _ = build.shard.heads(design.heads, 1)
        nope_size = config.qk_nope_head_dim
        self.heads = len(heads)
        self.latent_size = config.kv_lora_rank
        self.rope_size = config.qk_rope_head_dim
        self.q_sizes = [self.heads * nope_size, self.heads * self.rope_size]
        rope_order = channel_order(config, self.rope_size, 1, interleaved=design.rope_interleaved)

        # Queries come out as every head's plain part, and then every head's rotary part.
        q_rank = config.q_lora_rank
        self.compresses_q = bool(q_rank)
        if q_rank:
            self.q_down = build.linear(width, {"q_a_proj": q_rank}, bias=bias)
            self.q_norm = build.norm("q_a_layernorm", q_rank, _EPS)
        q = heads * (nope_size + self.rope_size)
        rows = torch.arange(len(q)).view(self.heads, -1)
        order = torch.cat(
            [rows[:, :nope_size].flatten(), rows[:, nope_size + rope_order].flatten()]
        )
        self.q = build.linear(q_rank or width, {"q_b_proj" if q_rank else "q_proj": q}, order=order)

        order = torch.cat([torch.arange(self.latent_size), self.latent_size + rope_order])
        self.kv_down = build.linear(
            width, {"kv_a_proj_with_mqa": len(order)}, bias=bias, order=order
        )
        self.kv_norm = build.norm("kv_a_layernorm", self.latent_size, _EPS)

        kv = heads * (nope_size + config.v_head_dim)
        kv_up = build.read({"kv_b_proj.weight": kv}, self.latent_size)
        kv_up = kv_up.view(self.heads, -1, self.latent_size)
        k_up = kv_up[:, :nope_size]
        v_up = kv_up[:, nope_size:]
        self.into_latent = build.backend.head_linear(k_up.transpose(1, 2).contiguous())
        self.out_of_latent = build.backend.head_linear(v_up.contiguous())
        self.out = build.linear(heads * config.v_head_dim, {"o_proj": width}, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        by_head = (len(x), self.heads, -1)
        q_input = self.q_norm(self.q_down(x), None)[0] if self.compresses_q else x
        q_nope, q_rope = self.q(q_input).split_with_sizes(self.q_sizes, dim=-1)
        latent, k_rope = self.kv_down(x).split_with_sizes([self.latent_size, self.rope_size], -1)
        q_rope, k_rope = context.rotate(q_rope, k_rope)

        q_latent = self.into_latent(q_nope.reshape(by_head))
        q = torch.cat([q_latent, q_rope.reshape(by_head)], dim=-1)
        latent, _ = self.kv_norm(latent, None)
        kv = torch.cat([latent, k_rope], dim=-1)

        mixed = self.attend(q.flatten(1), kv, x, q_input, context)
        # A backend without latent attention gives the rotary channels too.
        mixed = mixed.reshape(by_head)[..., : self.latent_size]
        return self.out(self.out_of_latent(mixed).flatten(1))

    def attend(self, q: Tensor, kv: Tensor, x: Tensor, q_input: Tensor, context: Context) -> Tensor:
        """Over all keys. Sparse attention chooses some, by the inputs of the projections."""
        return context.attend(q, kv, kv)
