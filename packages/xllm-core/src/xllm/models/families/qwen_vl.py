"""The vision of Qwen2.5-VL, Qwen3-VL and Qwen3.5, whose M-RoPE knows rows and columns."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from xllm.backend.ops.mrope import AXES
from xllm.models.builder import Builder
from xllm.models.spec import ImageSpec
from xllm.models.vision import Prepared, Vision


class _QwenVision(Vision):
    placeholder = "<|image_pad|>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers import AutoImageProcessor

        super().__init__(config, folder, build)
        self._processor: Any = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self._tower = self.tower(
            build.within("visual"), lambda: self._tower_class()._from_config(config.vision_config)
        )

    @abstractmethod
    def _tower_class(self) -> Any: ...

    def count_tokens(self, width: int, height: int) -> int:
        patches = self._processor.get_number_of_image_patches(height, width, {})
        return int(patches // self._processor.merge_size**2)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], return_tensors="pt")
        _, rows, columns = (batch["image_grid_thw"][0] // self._processor.merge_size).tolist()
        return Prepared(self.placeholder * (rows * columns), batch, (rows, columns))

    def encode(self, inputs: Any) -> Tensor:
        pixels = self.to_device(inputs["pixel_values"])
        out = self._tower(pixels, grid_thw=inputs["image_grid_thw"].to(self.target.device))
        return torch.stack([out.pooler_output, *getattr(out, "deepstack_features", ())], dim=1)


class Qwen25Vision(_QwenVision):
    """Each axis of M-RoPE has a section of the frequencies."""

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
        axes = [axis for axis, length in enumerate(sections) for _ in range(length)]
        return ImageSpec(mrope_axes=tuple(axes))

    def _tower_class(self) -> Any:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

        return modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel


class Qwen3Vision(_QwenVision):
    """The axes of M-RoPE take turns until each has its share, and the tower feeds DeepStack."""

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        sections = config.text_config.rope_parameters.get("mrope_section", (24, 20, 20))
        return ImageSpec(
            mrope_axes=_axes_in_turns(config, sections),
            deepstack_layers=len(config.vision_config.deepstack_visual_indexes),
        )

    def _tower_class(self) -> Any:
        from transformers.models.qwen3_vl import modeling_qwen3_vl

        return modeling_qwen3_vl.Qwen3VLVisionModel


class Qwen3MoeVision(Qwen3Vision):
    """The same, under another class of Transformers."""

    def _tower_class(self) -> Any:
        from transformers.models.qwen3_vl_moe import modeling_qwen3_vl_moe

        return modeling_qwen3_vl_moe.Qwen3VLMoeVisionModel


class Qwen35Vision(_QwenVision):
    """As Qwen3-VL's, without DeepStack."""

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        sections = config.text_config.rope_parameters.get("mrope_section", (11, 11, 10))
        return ImageSpec(mrope_axes=_axes_in_turns(config, sections))

    def _tower_class(self) -> Any:
        from transformers.models.qwen3_5 import modeling_qwen3_5

        return modeling_qwen3_5.Qwen3_5VisionModel


class Qwen35MoeVision(Qwen35Vision):
    """The same, under another class of Transformers."""

    def _tower_class(self) -> Any:
        from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

        return modeling_qwen3_5_moe.Qwen3_5MoeVisionModel


def _axes_in_turns(config: Any, sections: Sequence[int]) -> tuple[int, ...]:
    turns = (divmod(frequency, AXES) for frequency in range(config.text_config.head_dim // 2))
    return tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)
