"""The causal decoder that every family shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from attrs import evolve
from numpy.typing import NDArray
from torch import Tensor, nn

from xllm.backend import Rope, StepInputs, StepOutputs
from xllm.models.builder import Builder
from xllm.models.kv_cache import KVCache
from xllm.models.layers.context import Context
from xllm.models.layers.norm import rms_norm
from xllm.models.rope import rope_table
from xllm.models.sharding import Shard
from xllm.models.spec import CacheSpec, Design, LayerSpec


def cache_specs(layers: Sequence[LayerSpec], shard: Shard) -> list[CacheSpec | None]:
    """Each layer's cache, with the heads that this rank has."""

    def on_this_rank(layer: LayerSpec) -> CacheSpec | None:
        if layer.cache is None or not layer.splits_heads:
            return layer.cache
        heads, kv_heads = shard.heads(layer.cache.heads, layer.cache.kv_heads)
        return evolve(layer.cache, heads=len(heads), kv_heads=len(kv_heads))

    return [on_this_rank(layer) for layer in layers]


class Block(nn.Module):
    """A mixer and an MLP, each after a norm that also adds up the residual stream."""

    def __init__(
        self,
        design: Design,
        build: Builder,
        index: int,
        spec: LayerSpec,
        rope: Rope | None,
        cache: KVCache,
    ) -> None:
        super().__init__()
        self.rope = rope
        self.cache = cache.for_layer(index, rope)
        self.residual_scale = design.residual_scale

        build_mixer = build if spec.splits_heads else build.replicated()
        self.mixer = spec.mixer(design, build_mixer.within("self_attn"))
        self.mlp = spec.mlp(design, build, index)

        names = design.norms
        self.before_mixer = rms_norm(design, build, names.before_attention)
        self.before_mlp = rms_norm(design, build, names.before_mlp)
        self.after_mixer, self.after_mlp = (
            rms_norm(design, build, name) if name else None
            for name in (names.after_attention, names.after_mlp)
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, step: StepInputs
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.before_mixer(x, residual)
        x = self.mixer(x, Context(step, self.rope, self.cache))
        if self.after_mixer:
            x, _ = self.after_mixer(x, None)

        x, residual = self.before_mlp(_scaled(x, self.residual_scale), residual)
        x = self.mlp(x)
        if self.after_mlp:
            x, _ = self.after_mlp(x, None)
        return _scaled(x, self.residual_scale), residual


class Decoder(nn.Module):
    """A `Model` that is an embedding, a stack of blocks, a norm and a head."""

    def __init__(
        self,
        design: Design,
        layers: Sequence[LayerSpec],
        build: Builder,
        cache: KVCache,
        *,
        own_head: bool,
    ) -> None:
        super().__init__()
        config = design.config
        self.design = design
        self.cache = cache
        self.attention = cache.attention
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size

        rotary_specs = dict.fromkeys(layer.rope for layer in layers if layer.rope)
        tables = {spec: rope_table(config, spec, cache.max_context) for spec in rotary_specs}
        ropes = {spec: build.backend.rope(table) for spec, table in tables.items()}
        self.tables = list(tables.values())

        body = build.within("model")
        self.embedding = body.embedding("embed_tokens", self.vocab_size, self.hidden_size)
        self.blocks = nn.ModuleList()
        for index, layer in enumerate(layers):
            rope = ropes[layer.rope] if layer.rope else None
            build_block = body.within(f"layers.{index}")
            self.blocks.append(Block(design, build_block, index, layer, rope, cache))
        self.norm = rms_norm(design, body, "norm")
        self.head = (
            build.head("lm_head", self.vocab_size, self.hidden_size) if own_head else self.embedding
        )

    def forward(self, step: StepInputs) -> StepOutputs:
        step = step._replace(caches=list(step.caches))  # which the layers replace one by one
        images = step.images

        x = _scaled(self.embedding.lookup(step.tokens), self.design.embedding_scale)
        if images:
            x = x.index_copy(0, images.rows, images.features[:, 0])

        residual = None
        for index, block in enumerate(self.blocks):
            x, residual = block(x, residual, step)
            if images and index + 1 < images.features.shape[1]:
                x = x.index_add(0, images.rows, images.features[:, index + 1])

        hidden, _ = self.norm(x, residual)
        return StepOutputs(hidden, step.caches)

    def angles(self, axes: Any, positions: NDArray[np.int32]) -> Tensor:
        """A row of RoPE's table for each column of `positions`, each frequency on its own axis."""
        rows = positions[np.tile(axes, 2)].T.astype(np.int64)
        return self.tables[0].gather(0, torch.from_numpy(rows))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(_scaled(hidden, self.design.logit_scale))

    @property
    def idle_parameters(self) -> int:
        return sum(getattr(block.mlp, "idle_parameters", 0) for block in self.blocks)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
