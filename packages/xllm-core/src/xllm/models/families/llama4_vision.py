"""Llama 4's vision. Transformers' processor for it needs torchvision, so the tiling is here."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from xllm.models.builder import Builder
from xllm.models.vision import Prepared, Vision


class Tiler:
    """Cuts an image into square tiles. If there are several, a thumbnail follows them."""

    def __init__(self, side: int, settings: dict[str, Any]) -> None:
        """`settings` are the image processor's."""
        self._side = side
        self._most_tiles = settings.get("max_patches", 16)
        self._fills_tiles = settings.get("resize_to_max_canvas", False)
        self._mean = torch.tensor(settings.get("image_mean", 0.5)).bfloat16().view(-1, 1, 1)
        self._std = torch.tensor(settings.get("image_std", 0.5)).bfloat16().view(-1, 1, 1)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of tiles: the tightest that hold the image, or else the roomiest."""
        counts = range(1, self._most_tiles + 1)
        scales = {
            (rows, columns): min(rows * self._side / height, columns * self._side / width)
            for rows, columns in product(counts, counts)
            if rows * columns <= self._most_tiles
        }
        enlarging = [scale for scale in scales.values() if scale >= 1]
        best = min(enlarging) if enlarging and not self._fills_tiles else max(scales.values())
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)

    def tiles(self, image: Image) -> Tensor:
        """`[tiles, 3, side, side]`, normalized in bfloat16, as the model's own processor does."""
        side = self._side
        rows, columns = self.grid(*image.size)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)

        canvas = pixels.new_zeros(3, rows * side, columns * side)
        height, width = self._fitted(*image.size, rows, columns)
        canvas[:, :height, :width] = _resized(pixels, height, width)
        tiles = [tile for strip in canvas.chunk(rows, 1) for tile in strip.chunk(columns, 2)]
        if len(tiles) > 1:
            tiles.append(_resized(pixels, side, side))

        scaled = torch.stack(tiles).bfloat16() * (1 / 255)
        return (scaled - self._mean) / self._std

    def _fitted(self, width: int, height: int, rows: int, columns: int) -> tuple[int, int]:
        """The image's height and width on its tiles. It is enlarged to one tile at most."""
        # In tensors, so that the scale rounds to float32 where the model's own processor does.
        most_height: Any = torch.tensor(rows * self._side)
        most_width: Any = torch.tensor(columns * self._side)
        if not self._fills_tiles:
            most_height = min(max(height, self._side), most_height)
            most_width = min(max(width, self._side), most_width)

        if most_width / width < most_height / height:
            return max(int(height * (most_width / width)), 1), int(most_width)
        return int(most_height), max(int(width * (most_height / height)), 1)


class Llama4Vision(Vision):
    """Each tile becomes a fixed number of tokens, and other tokens mark the tiles' rows."""

    placeholder = "<|image|>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers.image_processing_base import ImageProcessingMixin
        from transformers.models.llama4 import modeling_llama4

        super().__init__(config, folder, build)
        tower = config.vision_config
        settings, _ = ImageProcessingMixin.get_image_processor_dict(folder)
        self._tiler = Tiler(tower.image_size, settings)
        patches_per_side = tower.image_size // tower.patch_size
        self._tile_tokens = int(patches_per_side * tower.pixel_shuffle_ratio) ** 2

        self._tower = self.tower(
            build.within("vision_model"),
            lambda: modeling_llama4.Llama4VisionModel._from_config(tower),
        )
        self._projector = self.tower(
            build.within("multi_modal_projector"),
            lambda: modeling_llama4.Llama4MultiModalProjector(config),
        )

    def count_tokens(self, width: int, height: int) -> int:
        tiles = math.prod(self._tiler.grid(width, height))
        return self._tile_tokens * (tiles + 1 if tiles > 1 else 1)

    def prepare(self, image: Image) -> Prepared:
        rows, columns = self._tiler.grid(*image.size)
        tile = "<|patch|>" * self._tile_tokens
        row = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        grid = row * rows if rows * columns > 1 else ""
        text = f"<|image_start|>{grid}<|image|>{tile}<|image_end|>"
        return Prepared(text, self._tiler.tiles(image))

    def encode(self, inputs: Tensor) -> Tensor:
        patches = [self._tower(self.to_device(tile[None])).last_hidden_state[0] for tile in inputs]
        embeddings: Tensor = self._projector(torch.cat(patches))
        return embeddings[:, None]


def _resized(pixels: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0]
