"""Idefics3, which SmolVLM is too."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.families.llama import llama
from xllm.models.spec import Design
from xllm.models.vision import Prepared, Vision


def idefics3(config: Any) -> Design:
    if config.model_type != "llama":
        raise CheckpointError(
            f"Idefics3 on a text model of type {config.model_type!r} is not supported"
        )
    return llama(config)


class Idefics3Vision(Vision):
    """An image is cut into tiles, and each tile becomes a fixed number of tokens."""

    placeholder = "<image>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers import AutoProcessor
        from transformers.models.idefics3.modeling_idefics3 import (
            Idefics3Connector,
            Idefics3VisionTransformer,
        )

        super().__init__(config, folder, build)
        self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self._tower = self.tower(
            build.within("model.vision_model"),
            lambda: Idefics3VisionTransformer._from_config(config.vision_config),
        )
        self._connector = self.tower(
            build.within("model.connector"), lambda: Idefics3Connector(config)
        )

    def count_tokens(self, width: int, height: int) -> int:
        images = self._processor.image_processor
        tiles, _, _ = images.get_number_of_image_patches(height, width, {})
        return int(max(tiles, 1) * self._processor.image_seq_len)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(
            text=self.placeholder, images=[image], add_special_tokens=False, return_tensors="pt"
        )
        text = self._processor.tokenizer.decode(batch["input_ids"][0])
        return Prepared(text, batch["pixel_values"][0])

    def encode(self, inputs: Tensor) -> Tensor:
        embeddings = []
        for tile in inputs:
            patches = self._tower(pixel_values=self.to_device(tile[None])).last_hidden_state
            embeddings.append(self._connector(patches)[0])
        return torch.cat(embeddings)[:, None]
