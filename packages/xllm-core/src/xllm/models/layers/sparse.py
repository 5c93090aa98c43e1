"""DeepSeek's sparse attention (DSA): latent attention over the keys that an indexer chooses."""

import torch
from torch import Tensor, nn

from xllm.models.builder import Builder
from xllm.models.layers.context import Context
from xllm.models.layers.latent import LatentAttention
from xllm.models.rope import channel_order
from xllm.models.spec import Design

_EPS = 1e-6


class Indexer(nn.Module):
    """The lightning indexer. Every rank runs all of it, so that all choose the same keys.

    RoPE turns the leading channels of each head. The published factors on the scores are positive
    and so change no choice, and they are left out.
    """

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__()
        config = design.config
        size = config.index_head_dim
        rope_size = config.qk_rope_head_dim
        self.heads = config.index_n_heads
        self.k_sizes = [rope_size, size - rope_size]
        self.q_sizes = [self.heads * each for each in self.k_sizes]
        interleaved = design.indexer_rope_interleaved
        rope_order = channel_order(config, rope_size, 1, interleaved=interleaved)

        # Queries come out as every head's rotary part, and then every head's plain part.
        rows = torch.arange(self.heads * size).view(self.heads, size)
        order = torch.cat([rows[:, rope_order].flatten(), rows[:, rope_size:].flatten()])
        self.q = build.linear(config.q_lora_rank, {"wq_b": len(order)}, order=order)

        # These are small, and the choice should not suffer from their rounding.
        exact = build.unquantized()
        order = torch.cat([rope_order, torch.arange(rope_size, size)])
        self.k = exact.linear(config.hidden_size, {"wk": size}, order=order)
        self.head_weights = exact.linear(config.hidden_size, {"weights_proj": self.heads})
        self.k_norm = build.layer_norm("k_norm", size, _EPS, order=order)

    def forward(self, x: Tensor, q_input: Tensor, context: Context) -> None:
        q_rope, q_nope = self.q(q_input).split_with_sizes(self.q_sizes, dim=-1)
        k, _ = self.k_norm(self.k(x), None)
        k_rope, k_nope = k.split_with_sizes(self.k_sizes, dim=-1)
        q_rope, k_rope = context.rotate(q_rope, k_rope)

        by_head = (len(x), self.heads, -1)
        q = torch.cat([q_rope.reshape(by_head), q_nope.reshape(by_head)], dim=-1)
        k = torch.cat([k_rope, k_nope], dim=-1)
        context.choose(q.flatten(1), k, self.head_weights(x))


class IndexedAttention(LatentAttention):
    """Sparse attention with an indexer of its own."""

    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        super().__init__(design, build)
        self.indexer = Indexer(design, build.within("indexer"))

    def attend(self, q: Tensor, kv: Tensor, x: Tensor, q_input: Tensor, context: Context) -> Tensor:
        self.indexer(x, q_input, context)
        return context.attend_to_chosen(q, kv, kv)


class ReusingAttention(LatentAttention):
    """Sparse attention over the keys that the last indexer before it has chosen."""

    splits_heads = True

    def attend(self, q: Tensor, kv: Tensor, x: Tensor, q_input: Tensor, context: Context) -> Tensor:
        return context.attend_to_chosen(q, kv, kv)
