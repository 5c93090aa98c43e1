"""The causal decoder that every family shares."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from attrs import evolve
from torch import Tensor, nn

from xllm.backend import Rope, StepInputs, StepOutputs
from xllm.backend.graphs import IMAGE_MASK, MROPE_POSITIONS
from xllm.backend.ops.mrope import AXES, MropeSpec
from xllm.backend.ops.soft_cap import SoftCapSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.kv_cache import KVCache
from xllm.models.layers.context import Context
from xllm.models.layers.images import ImageMerger
from xllm.models.layers.norm import rms_norm
from xllm.models.model import NamedInput
from xllm.models.rope import rope_table
from xllm.models.sharding import Shard
from xllm.models.spec import CacheSpec, Design, ImageSpec, LayerSpec, RotarySpec


def cache_specs(layers: Sequence[LayerSpec], shard: Shard) -> list[CacheSpec | None]:
    """Each layer's cache, with the heads that this rank has."""

    def on_this_rank(layer: LayerSpec) -> CacheSpec | None:
        if layer.cache is None or not layer.splits_heads:
            return layer.cache
        heads, kv_heads = shard.heads(layer.cache.heads, layer.cache.kv_heads)
        return evolve(layer.cache, heads=len(heads), kv_heads=len(kv_heads))

    return [on_this_rank(layer) for layer in layers]


class _Ropes(NamedTuple):
    """The ops for one table of angles."""

    plain: Rope | None = None
    multimodal: Rope | None = None


class Block(nn.Module):
    """A mixer and an MLP, each after a norm that also adds up the residual stream."""

    def __init__(
        self,
        design: Design,
        build: Builder,
        index: int,
        spec: LayerSpec,
        ropes: _Ropes,
        cache: KVCache,
    ) -> None:
        super().__init__()
        self.rope = ropes.plain
        self.mrope = ropes.multimodal
        self.cache = cache.for_layer(index, ropes.plain)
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
        mrope = self.mrope if MROPE_POSITIONS in step.named else None
        context = Context(step, self.rope, mrope, self.cache)

        x, residual = self.before_mixer(x, residual)
        x = self.mixer(x, context)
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
        images: ImageSpec | None,
        build: Builder,
        cache: KVCache,
        *,
        own_head: bool,
    ) -> None:
        super().__init__()
        self.design = design
        self.cache = cache
        self.vocab_size: int = design.config.vocab_size
        self.hidden_size: int = design.config.hidden_size

        rotary_specs = dict.fromkeys(layer.rope for layer in layers)
        ropes = {spec: self._make_ropes(build, spec, images) for spec in rotary_specs}

        body = build.within("model")
        self.embedding = body.embedding("embed_tokens", self.vocab_size, self.hidden_size)
        self.blocks = nn.ModuleList(
            Block(design, body.within(f"layers.{index}"), index, layer, ropes[layer.rope], cache)
            for index, layer in enumerate(layers)
        )
        self.norm = rms_norm(design, body, "norm")
        self.head = (
            build.head("lm_head", self.vocab_size, self.hidden_size) if own_head else self.embedding
        )
        cap = design.logit_soft_cap
        self.soft_cap = build.backend.make(SoftCapSpec(cap=cap)) if cap else None

        self.named_inputs: dict[str, NamedInput] = {}
        if images:
            self.images = ImageMerger(build, self.hidden_size, images.deepstack_layers)
            self.named_inputs |= self.images.named_inputs
        if images and images.mrope_axes:
            self.named_inputs[MROPE_POSITIONS] = NamedInput(AXES, torch.int32)

    def forward(self, step: StepInputs) -> StepOutputs:
        step = step._replace(caches=list(step.caches))  # which the layers replace one by one
        has_images = IMAGE_MASK in step.named

        x = _scaled(self.embedding.lookup(step.tokens), self.design.embedding_scale)
        if has_images:
            x = self.images.embed(x, step)

        residual = None
        for index, block in enumerate(self.blocks):
            x, residual = block(x, residual, step)
            if has_images:
                x = self.images.after_layer(index, x, step)

        hidden, _ = self.norm(x, residual)
        return StepOutputs(hidden, step.caches)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(_scaled(hidden, self.design.logit_scale))
        return self.soft_cap(logits) if self.soft_cap else logits

    @property
    def idle_parameters(self) -> int:
        return sum(getattr(block.mlp, "idle_parameters", 0) for block in self.blocks)

    def _make_ropes(
        self, build: Builder, spec: RotarySpec | None, images: ImageSpec | None
    ) -> _Ropes:
        if spec is None:
            return _Ropes()

        table = rope_table(self.design.config, spec, self.cache.max_context)
        plain = build.backend.rope(table)
        if not images or not images.mrope_axes:
            return _Ropes(plain)

        if 2 * len(images.mrope_axes) != spec.head_size:
            raise CheckpointError(
                f"mrope_section covers {len(images.mrope_axes)} frequencies, "
                f"but a head has {spec.head_size // 2}"
            )
        return _Ropes(plain, build.backend.make(MropeSpec(axes=images.mrope_axes), table=table))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
