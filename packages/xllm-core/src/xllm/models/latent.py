"""DeepSeek's latent attention, computed on the compressed vectors, so that only those are cached.

Each query is projected into the latent space and each result out of it. What is left between is
plain attention with one KV head, whose key and value are both the latent vector with its rotary part.
"""

import torch
from torch import Tensor, nn

from xllm.models.builder import Builder
from xllm.models.design import Design
from xllm.models.layers import Context
from xllm.models.rope import channel_order

_EPS = 1e-6


class LatentAttention(nn.Module):
    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        config, heads, bias = design.config, design.heads, design.qkv_bias
        width, rank, q_rank = config.hidden_size, config.kv_lora_rank, config.q_lora_rank
        plain, turning, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.heads, self.q_sizes, self.kv_sizes = (
            heads,
            [heads * plain, heads * turning],
            [rank, turning],
        )

        turned = channel_order(config, turning, 1, interleaved=design.rope_interleaved)
        rows = torch.arange(heads * (plain + turning)).view(heads, -1)
        order = torch.cat([rows[:, :plain].flatten(), rows[:, plain + turned].flatten()])
        self.q_down = build.linear(width, {"q_a_proj": q_rank}, bias=bias) if q_rank else None
        self.q_norm = build.norm("q_a_layernorm", q_rank, _EPS) if q_rank else None
        self.q = build.linear(
            q_rank or width, {"q_b_proj" if q_rank else "q_proj": len(order)}, order=order
        )
        order = torch.cat([torch.arange(rank), rank + turned])
        self.kv_down = build.linear(
            width, {"kv_a_proj_with_mqa": len(order)}, bias=bias, order=order
        )
        self.kv_norm = build.norm("kv_a_layernorm", rank, _EPS)
        up = build.read({"kv_b_proj.weight": heads * (plain + value)}, rank).view(heads, -1, rank)
        self.into_latent = build.backend.head_linear(up[:, :plain].transpose(1, 2).contiguous())
        self.out_of_latent = build.backend.head_linear(up[:, plain:].contiguous())
        self.out = build.linear(heads * value, {"o_proj": width}, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        by_head, latent_size = (len(x), self.heads, -1), self.kv_sizes[0]
        q = self.q(self.q_norm(self.q_down(x), None)[0] if self.q_down and self.q_norm else x)
        q_plain, q_turning = q.split_with_sizes(self.q_sizes, dim=-1)
        latent, k_turning = self.kv_down(x).split_with_sizes(self.kv_sizes, dim=-1)
        q_turning, k_turning = context.rotate(q_turning, k_turning)
        q = torch.cat(
            [self.into_latent(q_plain.reshape(by_head)), q_turning.reshape(by_head)], dim=-1
        )
        kv = torch.cat([self.kv_norm(latent, None)[0], k_turning], dim=-1)
        mixed = context.attend(q.flatten(1), kv, kv).reshape(by_head)[..., :latent_size]
        return self.out(self.out_of_latent(mixed).flatten(1))
