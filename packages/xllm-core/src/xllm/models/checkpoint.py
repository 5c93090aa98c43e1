"""A checkpoint, with the architecture that runs it."""

from functools import cached_property
from typing import TYPE_CHECKING

from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.pooling import Pooling, declared_pooling
from xllm.errors import CheckpointError
from xllm.models import families
from xllm.models.registry import architectures
from xllm.models.spec import Design, ImageSpec, LayerSpec

if TYPE_CHECKING:
    from xllm.models.via_transformers.definition import Definition


class Checkpoint(CheckpointConfig):
    """A checkpoint's settings, its architecture, and its model kind: llm, vlm or embedding."""

    def __init__(self, name: str, kind: str | None = None, model_impl: str = "auto") -> None:
        super().__init__(name)
        model_type = str(self.settings.get("model_type"))
        known = {} if model_impl == "transformers" else architectures(built_in=families)
        if model_impl == "native" and model_type not in known:
            raise CheckpointError(
                f"{name} has model_type {model_type!r}, and model_impl is native; "
                f"these have a native definition: {', '.join(sorted(known))}"
            )

        self.architecture = known.get(model_type)
        """`None` for a model that runs through Transformers, by its `definition`."""
        if self.architecture and self.architecture.config_type:
            self.settings["model_type"] = self.architecture.config_type
        self.vision = self.architecture.vision if self.architecture else None
        pooling = declared_pooling(self.location) or declared_pooling(self.base)

        has_vision = self.vision is not None and self.vision.runs(self.settings)
        generating_kind = "vlm" if has_vision else "llm"
        self.kind = kind or ("embedding" if pooling else generating_kind)
        self.pooling = (pooling or Pooling()) if self.kind == "embedding" else None

        if self.kind == "vlm" and not has_vision:
            raise CheckpointError(f"{name} is of type {model_type}, which xllm runs without vision")
        if self.settings.get("is_causal") is False:
            raise CheckpointError(
                f"{name} attends in both directions; xllm runs causal decoders only"
            )
        self.definition = None if self.architecture else self._definition()

    def _definition(self) -> "Definition":
        from xllm.models.via_transformers.definition import Definition

        return Definition(self, has_head=not self.pooling)

    def _needs_original_config(self) -> bool:
        return self.kind == "vlm" or self.architecture not in families.xllm_architectures()

    @cached_property
    def design(self) -> Design:
        assert self.architecture is not None, "a model that runs through Transformers has no design"
        return self.architecture.design(self.text_config)

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.design.layer_specs()

    @property
    def images(self) -> ImageSpec | None:
        """`None` if it is run without images."""
        return self.vision.spec(self.config) if self.vision and self.kind == "vlm" else None
