"""The vision of Qwen2.5-VL, Qwen3-VL and Qwen3.5, whose M-RoPE knows rows and columns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from xllm.backend.ops.mrope import AXES
from xllm.models.builder import Builder
from xllm.models.families.qwen_towers import Qwen3Tower, Qwen25Tower
from xllm.models.spec import ImageSpec
from xllm.models.tower import Tower
from xllm.models.vision import AS_BYTES, Prepared, Vision, image_processor


class _QwenVision(Vision):
    placeholder = "<|image_pad|>"
    tower_class: Callable[[Any, Builder, Any], Tower]

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        super().__init__(config, folder, build)
        self._processor = image_processor(folder)
        self.tower = self.tower_class(config, build.within("visual"), self._processor)

    def count_tokens(self, width: int, height: int) -> int:
        patches = self._processor.get_number_of_image_patches(height, width, {})
        return int(patches // self._processor.merge_size**2)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], **AS_BYTES)
        merge = self._processor.merge_size
        rows, columns = (batch["image_grid_thw"][0, 1:] // merge).tolist()
        by_token = batch["pixel_values"].astype(np.uint8).reshape(rows, columns, merge, merge, -1)
        tiles = by_token.swapaxes(1, 2).reshape(1, rows * merge, columns * merge, -1)
        return Prepared(self.placeholder * (rows * columns), tiles, (rows, columns))


class Qwen25Vision(_QwenVision):
    """Each axis of M-RoPE has a section of the frequencies."""

    tower_class = Qwen25Tower

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        sections = config.text_config.rope_parameters.get("mrope_section", (16, 24, 24))
        axes = [axis for axis, length in enumerate(sections) for _ in range(length)]
        return ImageSpec(mrope_axes=tuple(axes))


class Qwen3Vision(_QwenVision):
    """The axes of M-RoPE take turns until each has its share, and the tower feeds DeepStack."""

    tower_class = Qwen3Tower

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        sections = config.text_config.rope_parameters.get("mrope_section", (24, 20, 20))
        return ImageSpec(
            mrope_axes=_axes_in_turns(config, sections),
            deepstack_layers=len(config.vision_config.deepstack_visual_indexes),
        )


class Qwen35Vision(_QwenVision):
    """As Qwen3-VL's, without DeepStack."""

    tower_class = Qwen3Tower

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        sections = config.text_config.rope_parameters.get("mrope_section", (11, 11, 10))
        return ImageSpec(mrope_axes=_axes_in_turns(config, sections))


def _axes_in_turns(config: Any, sections: Sequence[int]) -> tuple[int, ...]:
    turns = (divmod(frequency, AXES) for frequency in range(config.text_config.head_dim // 2))
    return tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)
