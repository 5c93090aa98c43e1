"""The multi-token prediction (MTP) layer that Qwen3.5, DeepSeek-V3, GLM-4.5 and their kin ship."""

from functools import partial
from typing import NamedTuple, cast

import torch
from attrs import evolve
from torch import Tensor

from xllm.backend import StepInputs
from xllm.backend.graphs import IMAGE_MASK, MROPE_POSITIONS
from xllm.checkpoint.names import tensor_key
from xllm.errors import ConfigError
from xllm.models.builder import Builder
from xllm.models.checkpoint import Checkpoint
from xllm.models.decoder import Block, Decoder, Ropes
from xllm.models.heads.base import DraftHead, HeadSpec
from xllm.models.kv_cache import KVCache
from xllm.models.layers.norm import rms_norm
from xllm.models.spec import CacheSpec, LayerSpec


class _Layout(NamedTuple):
    """The names of an MTP layer's parts in a checkpoint."""

    mlp_index: int
    """The number that decides its kind of MLP."""
    block: str
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str


_QWEN = _Layout(
    mlp_index=0,
    block="mtp.layers.0",
    token_norm="mtp.pre_fc_norm_embedding",
    state_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    final_norm="mtp.norm",
)


def _deepseek_layout(layers: int) -> _Layout:
    """It is stored as the layer after the last."""
    block = f"model.layers.{layers}"
    return _Layout(
        mlp_index=layers,
        block=block,
        token_norm=f"{block}.enorm",
        state_norm=f"{block}.hnorm",
        projection=f"{block}.eh_proj",
        final_norm=f"{block}.shared_head.norm",
    )


class MtpHead(DraftHead):
    """A layer like the model's first with attention, on a projection of a token and a state.

    States are final hidden states, after their norm. Both token tables are the model's.
    """

    def __init__(
        self,
        layout: _Layout,
        twin: int,
        layer: LayerSpec,
        target: Decoder,
        build: Builder,
        cache: KVCache,
    ) -> None:
        width = target.hidden_size
        super().__init__(target, cache, width)
        design = target.design
        self.embedding = target.embedding
        self._target_logits = target.logits
        if IMAGE_MASK in target.named_inputs:
            self.images = target.images
            self.named_inputs |= target.images.named_inputs
        if MROPE_POSITIONS in target.named_inputs:
            self.named_inputs[MROPE_POSITIONS] = target.named_inputs[MROPE_POSITIONS]

        self.token_norm = rms_norm(design, build, layout.token_norm)
        self.state_norm = rms_norm(design, build, layout.state_norm)
        self.projection = build.linear(2 * width, {layout.projection: width})
        twin_block = cast(Block, target.blocks[twin])
        ropes = Ropes(twin_block.rope, twin_block.mrope)
        self.block = Block(design, build.within(layout.block), 0, layer, ropes, cache)
        self.final_norm = rms_norm(design, build, layout.final_norm)

    def first_state(self, target_states: Tensor) -> Tensor:
        return target_states

    def mix(self, state: Tensor, step: StepInputs) -> tuple[Tensor, Tensor | None]:
        embedded = self.embedding.lookup(step.tokens)
        if IMAGE_MASK in step.named:
            embedded = self.images.embed(embedded, step)

        embedded, _ = self.token_norm(embedded, None)
        state, _ = self.state_norm(state, None)
        x = self.projection(torch.cat([embedded, state], dim=-1))
        return self.block.mix(x, None, step, {})

    def next_state(self, x: Tensor, residual: Tensor) -> Tensor:
        state, _ = self.final_norm(x, residual)
        return state

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target_logits(hidden)


def mtp_head(checkpoint: Checkpoint, *, dummy: bool) -> HeadSpec:
    """The checkpoint's first MTP layer. With `dummy` weights, every model has one.

    The tensors decide: Qwen3-Next's config declares none, and fine-tunes keep only the config's.
    """
    layers = checkpoint.layers
    layouts = [_deepseek_layout(len(layers)), _QWEN]
    layout = next((each for each in layouts if dummy or _is_stored(each, checkpoint)), None)
    if layout is None:
        raise ConfigError(
            f"speculative_algorithm is mtp, but {checkpoint.name} has no multi-token prediction "
            f"layer: it has neither of the tensors {layouts[0].state_norm}.weight and "
            f"{layouts[1].state_norm}.weight"
        )

    twin = next(index for index, layer in enumerate(layers) if isinstance(layer.cache, CacheSpec))
    mlp = checkpoint.design.mlp
    layer = evolve(layers[twin], mlp=lambda design, build, _: mlp(design, build, layout.mlp_index))
    return HeadSpec(checkpoint, layer, partial(MtpHead, layout, twin, layer))


def _is_stored(layout: _Layout, checkpoint: Checkpoint) -> bool:
    return tensor_key(f"{layout.state_norm}.weight") in checkpoint.tensor_files.entries
