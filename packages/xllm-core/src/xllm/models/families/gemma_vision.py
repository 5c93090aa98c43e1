"""The vision of Gemma 3 and Gemma 4."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from xllm.models.builder import Builder
from xllm.models.spec import ImageSpec
from xllm.models.vision import Prepared, Vision

_BIDIRECTIONAL = frozenset({"bidirectional_attention"})


class Gemma3Vision(Vision):
    """An image is scaled to a square, whose tokens see each other in every layer."""

    placeholder = "<start_of_image>"

    def __init__(self, config: Any, folder: Path, build: Builder) -> None:
        from transformers import AutoImageProcessor, AutoModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__(config, folder, build)
        self.bidirectional_tokens = config.mm_tokens_per_image
        self._processor: Any = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self._tower = self.tower(
            build.within("vision_tower"), lambda: AutoModel.from_config(config.vision_config)
        )
        self._projector = self.tower(
            build.within("multi_modal_projector"), lambda: Gemma3MultiModalProjector(config)
        )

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
        batch = self._processor(images=[image], do_pan_and_scan=False, return_tensors="pt")
        tokens = "<image_soft_token>" * self.bidirectional_tokens
        return Prepared(f"\n\n<start_of_image>{tokens}<end_of_image>\n\n", batch["pixel_values"])

    def encode(self, inputs: Tensor) -> Tensor:
        patches = self._tower(pixel_values=self.to_device(inputs)).last_hidden_state
        embeddings: Tensor = self._projector(patches)
        return embeddings[0, :, None]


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
