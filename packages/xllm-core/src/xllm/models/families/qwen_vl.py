"""The vision of Qwen2.5-VL and Qwen3-VL, whose RoPE knows each image token's row and column."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from xllm.models.builder import Builder
from xllm.models.vision import Prepared, Vision


class _QwenVision(Vision):
    placeholder = "<|image_pad|>"

    def load(self, tower: Any, config: Any, folder: Path, build: Builder) -> None:
        from transformers import AutoImageProcessor

        self._processor: Any = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        build = build.within("visual")
        self._tower = self.tower(build, lambda: tower._from_config(config.vision_config))

    def count_tokens(self, width: int, height: int) -> int:
        patches = self._processor.get_number_of_image_patches(height, width, {})
        return int(patches // self._processor.merge_size**2)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], return_tensors="pt")
        _, rows, columns = (batch["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return Prepared(self.placeholder * (rows * columns), batch, (rows, columns))

    def encode(self, inputs: Any) -> Tensor:
        out = self._tower(
            self.place(inputs["pixel_values"]),
            grid_thw=inputs["image_grid_thw"].to(self.target.device),
        )
        return torch.stack([out.pooler_output, *getattr(out, "deepstack_features", ())], dim=1)


class Qwen25Vision(_QwenVision):
    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
            Qwen2_5_VisionTransformerPretrainedModel,
        )

        super().__init__(config, folder, build)
        self.load(Qwen2_5_VisionTransformerPretrainedModel, config, folder, build)
        self.rope_axes = np.repeat([0, 1, 2], config.text_config.rope_parameters["mrope_section"])


class Qwen3Vision(_QwenVision):
    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

        super().__init__(config, folder, build)
        self.load(Qwen3VLVisionModel, config, folder, build)
        sections = np.array(config.text_config.rope_parameters["mrope_section"])
        turn, axis = np.divmod(np.arange(config.text_config.head_dim // 2), 3)
        self.rope_axes = np.where(
            turn < sections[axis], axis, 0
        )  # the axes take turns until each has its share
