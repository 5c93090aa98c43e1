"""A checkpoint, with the architecture that runs it."""

from functools import cached_property

from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.pooling import Pooling, declared_pooling
from xllm.errors import CheckpointError
from xllm.models import families
from xllm.models.registry import find_architecture
from xllm.models.spec import Design, ImageSpec, LayerSpec


class Checkpoint(CheckpointConfig):
    """A checkpoint's settings, its architecture, and its model kind: llm, vlm or embedding."""

    def __init__(self, name: str, kind: str | None = None) -> None:
        super().__init__(name)
        model_type = str(self.settings.get("model_type"))
        self.architecture = find_architecture(name, model_type, built_in=families)
        if self.architecture.config_type:
            self.settings["model_type"] = self.architecture.config_type
        pooling = declared_pooling(self.location) or declared_pooling(self.base)

        vision = self.architecture.vision
        has_vision = vision is not None and vision.runs(self.settings)
        generating_kind = "vlm" if has_vision else "llm"
        self.kind = kind or ("embedding" if pooling else generating_kind)
        self.pooling = (pooling or Pooling()) if self.kind == "embedding" else None

        if self.kind == "vlm" and not has_vision:
            raise CheckpointError(f"{name} is of type {model_type}, which xllm runs without vision")
        if self.settings.get("is_causal") is False:
            raise CheckpointError(
                f"{name} attends in both directions; xllm runs causal decoders only"
            )

    def _needs_original_config(self) -> bool:
        return self.kind == "vlm" or self.architecture not in families.xllm_architectures()

    @cached_property
    def design(self) -> Design:
        return self.architecture.design(self.text_config)

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.design.layer_specs()

    @property
    def images(self) -> ImageSpec | None:
        """`None` if it is run without images."""
        vision = self.architecture.vision
        return vision.spec(self.config) if vision and self.kind == "vlm" else None
