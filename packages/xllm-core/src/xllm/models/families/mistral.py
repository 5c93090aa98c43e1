"""Mistral 3: Mistral or Ministral 3, with Pixtral's vision."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from attrs import evolve
from PIL.Image import Image
from torch import Tensor

from xllm.backend.ops.query_temperature import QueryTemperatureSpec
from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.layers.attention import TemperedAttention
from xllm.models.spec import Design
from xllm.models.vision import Prepared, Vision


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
        from transformers import AutoImageProcessor, AutoModel
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        super().__init__(config, folder, build)
        self._processor: Any = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self._token_side: int = config.vision_config.patch_size * config.spatial_merge_size
        layers = config.vision_feature_layer
        self._feature_layers = [layers] if isinstance(layers, int) else layers

        self._tower = self.tower(
            build.within("vision_tower"), lambda: AutoModel.from_config(config.vision_config)
        )
        self._projector = self.tower(
            build.within("multi_modal_projector"), lambda: Mistral3MultiModalProjector(config)
        )

    def count_tokens(self, width: int, height: int) -> int:
        from transformers.models.pixtral import image_processing_pil_pixtral as pixtral

        no_pixels = np.broadcast_to(0, (height, width, 3))
        height, width = pixtral.get_resize_output_image_size(
            no_pixels, self._processor.size["longest_edge"], self._token_side, "channels_last"
        )
        return (height // self._token_side) * (width // self._token_side)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], patch_size=self._token_side, return_tensors="pt")
        pixels = batch["pixel_values"]
        rows, columns = (side // self._token_side for side in pixels.shape[-2:])
        text = "[IMG_BREAK]".join([self.placeholder * columns] * rows)
        return Prepared(f"{text}[IMG_END]", pixels)

    def encode(self, inputs: Tensor) -> Tensor:
        sizes = torch.tensor([inputs.shape[-2:]], device=self.target.device)
        out = self._tower(self.to_device(inputs), image_sizes=sizes, output_hidden_states=True)
        patches = torch.cat([out.hidden_states[layer][0] for layer in self._feature_layers], dim=-1)
        embeddings: Tensor = self._projector(patches, sizes)
        return embeddings[:, None]
