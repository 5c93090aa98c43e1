"""The causal decoder that every family shares."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from xllm.backend import Rope, StepInputs, StepOutputs, state_plan
from xllm.backend.graphs import ADAPTER_SLOTS, IMAGE_MASK, MROPE_POSITIONS
from xllm.backend.ops.mrope import AXES, MropeSpec
from xllm.backend.ops.soft_cap import SoftCapSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.kv_cache import KVCache
from xllm.models.layers.context import Context, SharedKeys
from xllm.models.layers.images import ImageMerger
from xllm.models.layers.norm import rms_norm
from xllm.models.lora import applying
from xllm.models.model import NamedInput
from xllm.models.rope import rope_table
from xllm.models.sharding import Shard
from xllm.models.spec import Design, ImageSpec, LayerCacheSpec, LayerSpec, RotarySpec


def cache_specs(layers: Sequence[LayerSpec], shard: Shard) -> list[LayerCacheSpec | None]:
    """Each layer's cache, with the heads that this rank has."""
    return [
        layer.cache.on_rank(shard) if layer.cache and layer.splits_heads else layer.cache
        for layer in layers
    ]


class Ropes(NamedTuple):
    """The ops for one table of angles."""

    plain: Rope | None = None
    multimodal: Rope | None = None


class Branch(nn.Module):
    """A mixer or an MLP between its norms. The first of those adds up the residual stream."""

    def __init__(
        self,
        design: Design,
        build: Builder,
        module: nn.Module,
        before: str | None,
        after: str | None,
    ) -> None:
        super().__init__()
        self.module = module
        self.before = rms_norm(design, build, before) if before else None
        self.after = rms_norm(design, build, after) if after else None
        self.scale = design.residual_scale

    def forward(
        self, x: Tensor, residual: Tensor | None, *context: Context
    ) -> tuple[Tensor, Tensor]:
        """The hidden state comes and goes as two terms, which the next norm adds."""
        if self.before:
            x, residual = self.before(x, residual)
        else:
            x = residual = x if residual is None else x + residual

        x = self.module(x, *context)
        if self.after:
            x, _ = self.after(x, None)
        return _scaled(x, self.scale), residual


class Block(nn.Module):
    """One layer: a mixer and an MLP, or only one of the two."""

    def __init__(
        self,
        design: Design,
        build: Builder,
        index: int,
        spec: LayerSpec,
        ropes: Ropes,
        cache: KVCache,
    ) -> None:
        super().__init__()
        design = spec.design or design
        self.rope = ropes.plain
        self.mrope = ropes.multimodal
        self.cache = cache.for_layer(index, ropes.plain)
        self.first_state = cache.first_state(index)

        names = design.norms
        self.mixer = self.mlp = None
        if spec.mixer:
            build_mixer = build if spec.splits_heads else build.replicated()
            mixer = spec.mixer(design, build_mixer.within(spec.mixer_name))
            self.mixer = Branch(design, build, mixer, names.before_attention, names.after_attention)
        if spec.mlp:
            mlp = spec.mlp(design, build, index)
            self.mlp = Branch(design, build, mlp, names.before_mlp, names.after_mlp)

    def forward(
        self, x: Tensor, residual: Tensor | None, step: StepInputs, shared: SharedKeys
    ) -> tuple[Tensor, Tensor | None]:
        x, residual = self.mix(x, residual, step, shared)
        if self.mlp:
            x, residual = self.mlp(x, residual)
        return x, residual

    def mix(
        self, x: Tensor, residual: Tensor | None, step: StepInputs, shared: SharedKeys
    ) -> tuple[Tensor, Tensor | None]:
        if self.mixer:
            mrope = self.mrope if MROPE_POSITIONS in step.named else None
            context = Context(step, self.rope, mrope, self.cache, shared, self.first_state)
            x, residual = self.mixer(x, residual, context)
        return x, residual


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
        self.adapters = build.adapters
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
        self.layer_ends = design.layer_ends(design, body) if design.layer_ends else None
        self.norm = rms_norm(design, body, design.norms.final)
        self.head = (
            build.head("lm_head", self.vocab_size, self.hidden_size) if own_head else self.embedding
        )
        cap = design.logit_soft_cap
        self.soft_cap = build.backend.make(SoftCapSpec(cap=cap)) if cap else None

        last = layers[-1]
        is_plain = last.mixer and not last.reads_earlier_layer and not self.layer_ends
        deepstack_layers = images.deepstack_layers if images else 0
        self.can_stop_early = bool(is_plain) and len(layers) > max(deepstack_layers, 1)
        """Whether the last layer needs nothing of the others but their hidden states."""
        self.exposed_layers: tuple[int, ...] = ()
        """Those whose inputs follow the final hidden state in each row of the output."""

        self.named_inputs: dict[str, NamedInput] = {}
        if cache.bytes_per_slot:
            self.named_inputs[state_plan.STATE_PLAN] = NamedInput(state_plan.COLUMNS, torch.int32)
        if images:
            self.images = ImageMerger(build, self.hidden_size, images.deepstack_layers)
            self.named_inputs |= self.images.named_inputs
        if images and images.mrope_axes:
            self.named_inputs[MROPE_POSITIONS] = NamedInput(AXES, torch.int32)
        if build.adapters:
            self.named_inputs[ADAPTER_SLOTS] = NamedInput(1, torch.int32)

    def expose(self, layers: tuple[int, ...]) -> None:
        """For a draft head: have each step give all rows' hidden states, and these layers' inputs.

        The index after the last layer's stands for that layer's output.
        """
        self.can_stop_early = False
        self.exposed_layers = layers

    def forward(self, step: StepInputs) -> StepOutputs:
        with applying(self.adapters, step.named.get(ADAPTER_SLOTS)):
            return self._run_layers(step)

    def _run_layers(self, step: StepInputs) -> StepOutputs:
        step = step._replace(caches=list(step.caches))  # which the layers replace one by one
        has_images = IMAGE_MASK in step.named

        x = _scaled(self.embedding.lookup(step.tokens), self.design.embedding_scale)
        if has_images:
            x = self.images.embed(x, step)

        ends = self.layer_ends
        layer_inputs = ends.inputs(x, step) if ends else None

        residual = None
        shared: SharedKeys = {}
        exposed = {0: x.clone()} if 0 in self.exposed_layers else {}
        for index, block in enumerate(self.blocks):
            if step.stops_early and index == len(self.blocks) - 1:
                return StepOutputs(x + cast(Tensor, residual), step.caches)
            x, residual = block(x, residual, step, shared)
            if ends:
                x, residual = ends(index, x + residual, layer_inputs), None
            if has_images:
                x = self.images.after_layer(index, x, step)
            if index + 1 in self.exposed_layers:
                exposed[index + 1] = x.clone() if residual is None else x + residual

        hidden, _ = self.norm(x, residual)
        if exposed:
            hidden = torch.cat([hidden, *(exposed[index] for index in self.exposed_layers)], -1)
        return StepOutputs(hidden, step.caches)

    def finish(self, hidden: Tensor, step: StepInputs, rows: Tensor) -> StepOutputs:
        """After a step that stopped early: the last layer, whose MLP takes only these rows."""
        step = step._replace(caches=list(step.caches))
        last = cast(Block, self.blocks[-1])
        slots = step.named.get(ADAPTER_SLOTS)
        with applying(self.adapters, slots):
            x, residual = last.mix(hidden, None, step, {})

        if len(rows):
            x, residual = x[rows], cast(Tensor, residual)[rows]
            if last.mlp:
                with applying(self.adapters, None if slots is None else slots[rows]):
                    x, residual = last.mlp(x, residual)
            hidden[rows], _ = self.norm(x, residual)
        return StepOutputs(hidden, step.caches)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.exposed_layers:
            hidden = hidden[:, : self.hidden_size]
        logits = self.head(_scaled(hidden, self.design.logit_scale))
        return self.soft_cap(logits) if self.soft_cap else logits

    @property
    def idle_parameters(self) -> int:
        return idle_parameters(self)

    def _make_ropes(
        self, build: Builder, spec: RotarySpec | None, images: ImageSpec | None
    ) -> Ropes:
        if spec is None:
            return Ropes()

        table = rope_table(self.design.config, spec, self.cache.max_context)
        plain = build.backend.rope(table)
        if not images or not images.mrope_axes:
            return Ropes(plain)

        if 2 * len(images.mrope_axes) != spec.head_size:
            raise CheckpointError(
                f"mrope_section covers {len(images.mrope_axes)} frequencies, "
                f"but a head has {spec.head_size // 2}"
            )
        return Ropes(plain, build.backend.make(MropeSpec(axes=images.mrope_axes), table=table))


def idle_parameters(model: nn.Module) -> int:
    """Those that a token does not use, in all parts of the model."""
    parts = (module for module in model.modules() if module is not model)
    return sum(getattr(module, "idle_parameters", 0) for module in parts)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
