"""The vision of Gemma 3 and Gemma 4."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from xllm.models.builder import Builder
from xllm.models.encoder_pieces import Block
from xllm.models.families.gemma4_tower import Gemma4Tower
from xllm.models.families.siglip import Siglip
from xllm.models.spec import ImageSpec
from xllm.models.tower import patches_of
from xllm.models.vision import AS_BYTES, Prepared, Vision, image_processor

_BIDIRECTIONAL = frozenset({"bidirectional_attention"})


class Gemma3Vision(Vision):
    """An image is scaled to a square, whose tokens see each other in every layer."""

    placeholder = "<start_of_image>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        super().__init__(config, folder, build)
        self.bidirectional_tokens = config.mm_tokens_per_image
        self._processor = image_processor(folder)
        self._patch_size = config.vision_config.patch_size
        self.tower = _Gemma3Tower(config, build, self._processor)

    @classmethod
    def features(cls, settings: Mapping[str, Any]) -> frozenset[str]:
        return _BIDIRECTIONAL

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        layers = range(config.text_config.num_hidden_layers)
        return ImageSpec(bidirectional_layers=frozenset(layers))

    def count_tokens(self, width: int, height: int) -> int:
        return self.bidirectional_tokens

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], do_pan_and_scan=False, **AS_BYTES)
        tokens = "<image_soft_token>" * self.bidirectional_tokens
        tiles = patches_of(batch["pixel_values"], self._patch_size)
        return Prepared(f"\n\n<start_of_image>{tokens}<end_of_image>\n\n", tiles)


class _Gemma3Tower(Siglip):
    """SigLIP, and then the average of each token's patches."""

    def __init__(self, config: Any, build: Builder, processor: Any) -> None:
        tower = config.vision_config
        merge = tower.image_size // tower.patch_size // math.isqrt(config.mm_tokens_per_image)
        super().__init__(config, build.within("vision_tower"), processor, merge)

        build = build.within("multi_modal_projector")
        self.token_norm = build.norm("mm_soft_emb_norm", self.width, tower.layer_norm_eps, offset=1)
        weight = build.read({"mm_input_projection_weight": self.width}, self.text_width)
        self.projector = build.backend.linear(weight.T.contiguous())

    def project(self, block: Block) -> Tensor:
        x, _ = self.norm(block.x, block.residual)
        x, _ = self.token_norm(self.average(x).to(x.dtype), None)
        return self.projector(x)


class Gemma4Vision(Vision):
    """An image keeps its shape, and is scaled to fill a budget of tokens."""

    placeholder = "<|image|>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        super().__init__(config, folder, build)
        self._processor = image_processor(folder)
        self.tower = Gemma4Tower(config, build, self._processor)
        if self.spec(config).bidirectional_layers:
            self.bidirectional_tokens = self._processor.max_soft_tokens

    @classmethod
    def runs(cls, settings: Mapping[str, Any]) -> bool:
        return bool(settings.get("vision_config"))

    @classmethod
    def features(cls, settings: Mapping[str, Any]) -> frozenset[str]:
        text_settings = settings.get("text_config") or {}
        return _BIDIRECTIONAL if text_settings.get("use_bidirectional_attention") else frozenset()

    @classmethod
    def spec(cls, config: Any) -> ImageSpec:
        """In the larger models, an image's tokens see each other in the layers with a window."""
        text = config.text_config
        if text.use_bidirectional_attention != "vision":
            return ImageSpec()
        layers = (i for i, each in enumerate(text.layer_types) if each == "sliding_attention")
        return ImageSpec(bidirectional_layers=frozenset(layers))

    def count_tokens(self, width: int, height: int) -> int:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        patch_size = self._processor.patch_size
        pooling = self._processor.pooling_kernel_size
        height, width = gemma4.get_aspect_ratio_preserving_size(
            height=height,
            width=width,
            patch_size=patch_size,
            max_patches=self._processor.max_soft_tokens * pooling**2,
            pooling_kernel_size=pooling,
        )
        return int(height * width // (patch_size * pooling) ** 2)

    def prepare(self, image: Image) -> Prepared:
        batch = self._processor(images=[image], **AS_BYTES)
        columns, rows = batch["image_position_ids"][0].max(axis=0) + 1
        patches = batch["pixel_values"][0, : rows * columns]  # padding follows
        tokens = self.placeholder * int(batch["num_soft_tokens_per_image"][0])
        return Prepared(f"<|image>{tokens}<image|>", patches.reshape(1, rows, columns, -1))
