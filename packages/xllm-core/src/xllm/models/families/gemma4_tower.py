"""Gemma 4's vision tower, whose layers are those of its decoder without the cache."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xllm.backend import Linear, Norm, Rope
from xllm.backend.ops.clamp import ClampSpec
from xllm.backend.ops.gate import GateSpec
from xllm.backend.ops.packed_attention import PackedAttentionSpec
from xllm.backend.ops.qk_norm import norm_heads
from xllm.models.builder import Builder
from xllm.models.encoder import plain_activation
from xllm.models.encoder_pieces import Block
from xllm.models.tower import (
    COLUMN,
    ROW,
    Patches,
    PixelScale,
    Tower,
    axial_rope,
    rope_frequencies,
)


class Gemma4Tower(Tower):
    """A learned embedding for each row and each column, 2-D RoPE, and the average of patches."""

    def __init__(self, config: Any, build: Builder, processor: Any) -> None:
        tower = config.vision_config
        super().__init__(config, build, tower.pooling_kernel_size)
        self.norm = _weightless_norm(tower, build, self.width)
        outputs = {"embed_vision.embedding_projection": self.text_width}
        self.projector = build.linear(self.width, outputs)
        build = build.within("vision_tower")

        channels = np.tile(np.arange(3), tower.patch_size**2)
        self.scale = PixelScale(self, processor, channels)
        outputs = {"patch_embedder.input_proj": self.width}
        self.patch_projection = build.linear(len(channels), outputs)
        name = "patch_embedder.position_embedding_table"
        tables = build.read({name: 2}, tower.position_embedding_size, self.width)
        self.column_table, self.row_table = map(build.backend.embedding, tables)

        frequencies = rope_frequencies(tower, tower.head_dim // 2)
        rope = axial_rope(build, {COLUMN: frequencies, ROW: frequencies})
        self.layers = [
            _Layer(tower, build.within(f"encoder.layers.{index}"), rope)
            for index in range(tower.num_hidden_layers)
        ]

        self.standard: list[Tensor] = []
        """What the tokens are shifted and then scaled by, if anything."""
        for name in ("std_bias", "std_scale") if tower.standardize else ():
            values = build.read({name: self.width}, dtype=torch.float32)
            self.standard.append(self.keep(values.numpy()))

    def embed(self, patches: Patches) -> Block:
        centred = 2 * (self.scale(patches.values) - 0.5)
        x = self.patch_projection(centred.to(self.backend.target.activation_dtype))
        rows, columns = map(self.upload, patches.positions)
        embeddings = self.column_table.lookup(columns) + self.row_table.lookup(rows)
        return Block(x, embeddings, self.rope_positions(patches.positions))

    def project(self, block: Block) -> Tensor:
        x = self.average(block.hidden) * self.width**0.5
        if self.standard:
            shift, factor = self.standard
            x = (x - shift) * factor
        x, _ = self.norm(x.to(block.x.dtype), None)
        return self.projector(x)


class _Layer:
    """Norms before and after each branch, and on each head of the queries, keys and values."""

    def __init__(self, tower: Any, build: Builder, rope: Rope) -> None:
        width = tower.hidden_size
        inner = tower.intermediate_size
        size = tower.head_dim
        heads = tower.num_attention_heads
        kv_heads = tower.num_key_value_heads
        self.head_size: int = size
        self.rope = rope

        norm = partial(build.norm, width=width, eps=tower.rms_norm_eps)
        self.input_norm = norm("input_layernorm")
        self.attention_norm = norm("post_attention_layernorm")
        self.mlp_input_norm = norm("pre_feedforward_layernorm")
        self.mlp_norm = norm("post_feedforward_layernorm")

        # The checkpoint rotates each axis's half of a head within itself.
        order = torch.arange(size).view(2, 2, -1).transpose(0, 1).flatten()
        orders = (torch.arange(heads)[:, None] * size + order).flatten()
        linear = partial(_clipped_linear, tower, build)
        self.q = linear("self_attn.q_proj", width, heads * size, orders)
        self.k = linear("self_attn.k_proj", width, kv_heads * size, orders[: kv_heads * size])
        self.v = linear("self_attn.v_proj", width, kv_heads * size)
        self.out = linear("self_attn.o_proj", heads * size, width)
        self.q_norm = norm("self_attn.q_norm", width=size, order=order)
        self.k_norm = norm("self_attn.k_norm", width=size, order=order)
        self.v_norm = _weightless_norm(tower, build, size)
        spec = PackedAttentionSpec(heads=heads, kv_heads=kv_heads, head_size=size, scale=1.0)
        self.attention = build.backend.make(spec, bias=None)

        self.gate = linear("mlp.gate_proj", width, inner)
        self.up = linear("mlp.up_proj", width, inner)
        self.down = linear("mlp.down_proj", inner, width)
        self.activation = plain_activation(build, tower.hidden_activation)
        self.multiply = build.backend.make(GateSpec(function="identity"))

    def before_attention(
        self, x: Tensor, residual: Tensor | None, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        assert positions is not None
        x, residual = self.input_norm(x, residual)
        q = norm_heads(self.q_norm, self.q(x), self.head_size)
        k = norm_heads(self.k_norm, self.k(x), self.head_size)
        v = norm_heads(self.v_norm, self.v(x), self.head_size)
        q, k = self.rope(q, k, positions)
        return q, k, v, residual

    def after_attention(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, _ = self.attention_norm(self.out(attended), None)
        x, residual = self.mlp_input_norm(x, residual)
        x = self.down(self.multiply(self.activation(self.gate(x)), self.up(x)))
        x, _ = self.mlp_norm(x, None)
        return x, residual


def _clipped_linear(
    tower: Any, build: Builder, name: str, inputs: int, outputs: int, order: Tensor | None = None
) -> Linear:
    """In the smaller models, each projection has its own bounds for what goes in and comes out."""
    build = build.within(name)
    linear = build.linear(inputs, {"linear": outputs}, order=order)
    if not tower.use_clipped_linears:
        return linear

    def clamp(side: str) -> Linear:
        low, high = build.read({f"{side}_min": 1, f"{side}_max": 1}, dtype=torch.float32).tolist()
        return build.backend.make(ClampSpec(low=low, high=high))

    before = clamp("input")
    after = clamp("output")
    return lambda x: after(linear(before(x)))


def _weightless_norm(tower: Any, build: Builder, width: int) -> Norm:
    ones = torch.ones(width, dtype=build.backend.target.activation_dtype)
    return build.backend.norm(ones, tower.rms_norm_eps)
