"""Gemma 4's vision, in the models that read an image's tokens in causal order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from xllm.models.builder import Builder
from xllm.models.vision import Prepared, Vision


class Gemma4Vision(Vision):
    """An image keeps its shape, and is scaled to fill a budget of tokens."""

    placeholder = "<|image|>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers import AutoImageProcessor, AutoModel
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__(config, folder, build)
        self._processor: Any = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self._tower = self.tower(
            build.within("vision_tower"), lambda: AutoModel.from_config(config.vision_config)
        )
        self._embedder = self.tower(
            build.within("embed_vision"),
            lambda: Gemma4MultimodalEmbedder(config.vision_config, config.text_config),
        )

    @classmethod
    def runs(cls, settings: Mapping[str, Any]) -> bool:
        text_settings = settings.get("text_config") or {}
        is_causal = not text_settings.get("use_bidirectional_attention")
        return is_causal and bool(settings.get("vision_config"))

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
        batch = self._processor(images=[image], return_tensors="pt")
        tokens = self.placeholder * int(batch.pop("num_soft_tokens_per_image")[0])
        return Prepared(f"<|image>{tokens}<image|>", batch)

    def encode(self, inputs: Any) -> Tensor:
        pooled = self._tower(
            pixel_values=inputs["pixel_values"].to(self.target.device),
            pixel_position_ids=inputs["image_position_ids"].to(self.target.device),
        )
        embeddings: Tensor = self._embedder(pooled.last_hidden_state)
        return embeddings[:, None]
