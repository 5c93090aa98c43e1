"""Idefics3, which SmolVLM is too."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from xllm.errors import CheckpointError
from xllm.models.builder import Builder
from xllm.models.encoder_pieces import Block
from xllm.models.families.llama import llama
from xllm.models.families.siglip import Siglip
from xllm.models.spec import Design
from xllm.models.tower import Patches, patches_of
from xllm.models.vision import AS_BYTES, Prepared, Vision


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

        super().__init__(config, folder, build)
        self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self._patch_size = config.vision_config.patch_size
        self.tower = _Idefics3Tower(config, build, self._processor.image_processor)

    def count_tokens(self, width: int, height: int) -> int:
        images = self._processor.image_processor
        tiles, _, _ = images.get_number_of_image_patches(height, width, {})
        return int(max(tiles, 1) * self._processor.image_seq_len)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(
            text=self.placeholder,
            images=[image],
            add_special_tokens=False,
            do_pad=False,
            **AS_BYTES,
        )
        text = self._processor.tokenizer.decode(batch["input_ids"][0])
        return Prepared(text, patches_of(batch["pixel_values"][0], self._patch_size))


class _Idefics3Tower(Siglip):
    """SigLIP, whose table of positions is stretched to the tile, and then pixel shuffle."""

    def __init__(self, config: Any, build: Builder, processor: Any) -> None:
        super().__init__(config, build.within("model.vision_model"), processor, config.scale_factor)
        outputs = {"model.connector.modality_projection.proj": self.text_width}
        self.connector = build.linear(self.patches_per_token * self.width, outputs)

        # In torch's float32, since where the edges of the cells round decides some patches.
        patches = processor.max_image_size["longest_edge"] // config.vision_config.patch_size
        fractions = torch.arange(patches).float() * (1 / torch.tensor(patches))
        edges = torch.arange(1 / self.side, 1.0, 1 / self.side)
        self.cells = torch.bucketize(fractions, edges, right=True, out_int32=True).numpy()

    def table_positions(self, patches: Patches) -> NDArray[np.int32]:
        return self.cells[patches.positions]

    def project(self, block: Block) -> Tensor:
        x, _ = self.norm(block.x, block.residual)
        return self.connector(self.side_by_side(x))
