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

from xllm.backend.ops.select_rows import SelectRowsSpec
from xllm.models.builder import Builder
from xllm.models.encoder import (
    EncoderLayer,
    EncoderNames,
    EncoderSpec,
    encoder_norm,
    plain_activation,
)
from xllm.models.encoder_pieces import Block
from xllm.models.tower import (
    COLUMN,
    ROW,
    Layout,
    Patches,
    Tower,
    axial_rope,
    patches_of,
    rope_frequencies,
)
from xllm.models.vision import Prepared, Vision

_NAMES = EncoderNames(
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.o_proj",
    up=("mlp.fc1",),
    down="mlp.fc2",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
)
_CLASS_POSITION = -1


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

        super().__init__(config, folder, build)
        tower = config.vision_config
        settings, _ = ImageProcessingMixin.get_image_processor_dict(folder)
        self._tiler = Tiler(tower.image_size, settings)
        self._patch_size = tower.patch_size
        self.tower = _Llama4Tower(config, build)
        self._tile_tokens: int = (tower.image_size // tower.patch_size // self.tower.merge) ** 2

    def count_tokens(self, width: int, height: int) -> int:
        tiles = math.prod(self._tiler.grid(width, height))
        return self._tile_tokens * (tiles + 1 if tiles > 1 else 1)

    def prepare(self, image: Image) -> Prepared:
        rows, columns = self._tiler.grid(*image.size)
        tile = "<|patch|>" * self._tile_tokens
        row = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        grid = row * rows if rows * columns > 1 else ""
        text = f"<|image_start|>{grid}<|image|>{tile}<|image_end|>"
        pixels = self._tiler.tiles(image).float().numpy()
        return Prepared(text, patches_of(pixels, self._patch_size))


class _Llama4Tower(Tower):
    """Learned positions and 2-D RoPE together, a class token, and an MLP after pixel shuffle."""

    def __init__(self, config: Any, build: Builder) -> None:
        tower = config.vision_config
        super().__init__(config, build, round(1 / tower.pixel_shuffle_ratio))
        outputs = {"multi_modal_projector.linear_1": self.text_width}
        self.projector = build.linear(tower.vision_output_dim, outputs)
        build = build.within("vision_model")

        self.side: int = tower.image_size // tower.patch_size
        outputs = {"patch_embedding.linear": self.width}
        self.patch_projection = build.linear(3 * tower.patch_size**2, outputs)
        table = build.read({"positional_embedding_vlm": self.side**2 + 1}, self.width)
        self.table = build.backend.embedding(table)
        class_row = build.read({"class_embedding": self.width}, dtype=torch.float32)
        self.class_row = self.keep(class_row[None].numpy())
        self.select = build.backend.make(SelectRowsSpec())

        spec = EncoderSpec(
            names=_NAMES,
            width=self.width,
            heads=tower.num_attention_heads,
            head_size=self.width // tower.num_attention_heads,
            inner_size=tower.intermediate_size,
            activation="gelu",
            norm_eps=1e-5,
        )
        frequencies = rope_frequencies(tower, spec.head_size // 2)
        rope = axial_rope(build, {COLUMN: frequencies, ROW: frequencies})
        neighbours = torch.arange(spec.head_size).view(-1, 2).T.flatten()
        self.first_norm = encoder_norm(spec, build, "layernorm_pre")
        self.layers = [
            EncoderLayer(spec, build.within(f"model.layers.{i}"), rope=rope, head_order=neighbours)
            for i in range(tower.num_hidden_layers)
        ]
        self.norm = encoder_norm(spec, build, "layernorm_post")

        adapter = build.within("vision_adapter.mlp")
        inner = tower.projector_output_dim
        self.first = adapter.linear(tower.intermediate_size, {"fc1": tower.projector_input_dim})
        self.second = adapter.linear(inner, {"fc2": inner})
        self.activation = plain_activation(build, "gelu")

    def layout(self, rows: int, columns: int) -> Layout:
        """The class token follows the patches."""
        layout = super().layout(rows, columns)
        positions = np.pad(layout.positions, ((0, 0), (0, 1)), constant_values=_CLASS_POSITION)
        return layout._replace(positions=positions)

    def embed(self, patches: Patches) -> Block:
        rows, columns = patches.positions
        is_class = rows == _CLASS_POSITION
        x = self.patch_projection(patches.values.to(self.backend.target.activation_dtype))
        mask = self.upload(is_class[:, None].astype(np.int32))
        x = self.select(mask, self.class_row.to(x.dtype).expand(len(x), -1), x)

        indices = np.where(is_class, self.side**2, rows * self.side + columns)
        x, _ = self.first_norm(x, self.table.lookup(self.upload(indices)))
        return Block(x, positions=self.rope_positions(patches.positions - _CLASS_POSITION))

    def project(self, block: Block) -> Tensor:
        x, _ = self.norm(block.x, block.residual)
        x = self.activation(self.first(self.side_by_side(x)))
        return self.projector(self.activation(self.second(x)))


def _resized(pixels: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0]
