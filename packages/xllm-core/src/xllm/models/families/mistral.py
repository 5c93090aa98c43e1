"""Mistral 3: Mistral or Ministral 3, with Pixtral's vision."""

from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve
from PIL.Image import Image
from torch import Tensor

from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.encoder import (
    EncoderLayer,
    EncoderNames,
    EncoderSpec,
    encoder_norm,
    plain_activation,
)
from xllm.models.encoder_pieces import Block
from xllm.models.families.llama import llama
from xllm.models.layers.attention import TemperedAttention
from xllm.models.spec import Design
from xllm.models.tower import (
    COLUMN,
    ROW,
    PatchConvolution,
    Patches,
    Tower,
    axial_rope,
    patches_of,
    rope_frequencies,
)
from xllm.models.vision import AS_BYTES, Prepared, Vision, image_processor

_PIXTRAL_NAMES = EncoderNames(
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.o_proj",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
    attention_norm="attention_norm",
    mlp_norm="ffn_norm",
)


def mistral3(config: Any) -> Design:
    if config.model_type == "ministral3":
        return ministral3(config)
    if config.model_type != "mistral":
        raise CheckpointError(
            f"Mistral 3 on a text model of type {config.model_type!r} is not supported"
        )
    return llama(config)


def ministral3(config: Any) -> Design:
    return evolve(llama(config), attention=_MinistralAttention)


class _MinistralAttention(TemperedAttention):
    splits_heads = True

    def __init__(self, design: Design, build: Builder) -> None:
        rope = design.config.rope_parameters
        spec = QueryTemperatureSpec(
            gain=rope["llama_4_scaling_beta"], period=rope["original_max_position_embeddings"]
        )
        super().__init__(design, build, spec)


class PixtralVision(Vision):
    """An image keeps its shape, and a token ends each row of its patches."""

    placeholder = "[IMG]"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        super().__init__(config, folder, build)
        self._processor = image_processor(folder)
        self._patch_size: int = config.vision_config.patch_size
        self._token_side: int = self._patch_size * config.spatial_merge_size
        self.tower = _Pixtral(config, build, self._processor)

    def count_tokens(self, width: int, height: int) -> int:
        from transformers.models.pixtral import image_processing_pil_pixtral as pixtral

        no_pixels = np.broadcast_to(0, (height, width, 3))
        height, width = pixtral.get_resize_output_image_size(
            no_pixels, self._processor.size["longest_edge"], self._token_side, "channels_last"
        )
        return (height // self._token_side) * (width // self._token_side)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], patch_size=self._token_side, **AS_BYTES)
        pixels = batch["pixel_values"]
        rows, columns = (side // self._token_side for side in pixels.shape[-2:])
        text = "[IMG_BREAK]".join([self.placeholder * columns] * rows)
        return Prepared(f"{text}[IMG_END]", patches_of(pixels, self._patch_size))


class _Pixtral(Tower):
    """Llama's layer with 2-D RoPE, in which rows and columns take the frequencies in turns."""

    def __init__(self, config: Any, build: Builder, processor: Any) -> None:
        super().__init__(config, build, config.spatial_merge_size)
        tower = config.vision_config
        spec = EncoderSpec(
            names=_PIXTRAL_NAMES,
            width=self.width,
            heads=tower.num_attention_heads,
            head_size=self.width // tower.num_attention_heads,
            inner_size=tower.intermediate_size,
            activation=tower.hidden_act,
            gated=True,
            norm="rms",
            norm_eps=1e-5,
            attention_bias=False,
            mlp_bias=False,
        )
        frequencies = rope_frequencies(tower, spec.head_size)
        rope = axial_rope(build, {ROW: frequencies[0::2], COLUMN: frequencies[1::2]})

        kernel = tower.patch_size, tower.patch_size
        within = build.within("vision_tower.patch_conv")
        self.convolution = PatchConvolution(self, within, processor, kernel, bias=False)
        self.first_norm = encoder_norm(spec, build, "vision_tower.ln_pre")
        self.layers = [
            EncoderLayer(spec, build.within(f"vision_tower.transformer.layers.{index}"), rope=rope)
            for index in range(_used_layers(config))
        ]

        build = build.within("multi_modal_projector")
        bias = config.multimodal_projector_bias
        merged_width = self.patches_per_token * self.width
        self.norm = build.norm("norm", self.width, config.text_config.rms_norm_eps)
        self.merger = build.linear(merged_width, {"patch_merger.merging_layer": self.width})
        self.up = build.linear(self.width, {"linear_1": self.text_width}, bias=bias)
        self.activation = plain_activation(build, config.projector_hidden_act)
        self.down = build.linear(self.text_width, {"linear_2": self.text_width}, bias=bias)

    def embed(self, patches: Patches) -> Block:
        x, _ = self.first_norm(self.convolution(patches.values), None)
        return Block(x, positions=self.rope_positions(patches.positions))

    def project(self, block: Block) -> Tensor:
        x, _ = self.norm(block.x, block.residual)
        by_channel = x.reshape(-1, self.patches_per_token, self.width).transpose(1, 2).flatten(1)
        return self.down(self.activation(self.up(self.merger(by_channel))))


def _used_layers(config: Any) -> int:
    """How many layers come before the hidden state that the projector takes."""
    states = range(config.vision_config.num_hidden_layers + 1)
    chosen = np.ravel(config.vision_feature_layer).tolist()
    if len(chosen) != 1 or not -len(states) <= chosen[0] < len(states):
        raise CheckpointError(f"vision_feature_layer is {chosen}, but must name one of the layers")
    return int(states[chosen[0]])
