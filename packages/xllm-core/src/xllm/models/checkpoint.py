"""A checkpoint, with the architecture that runs it."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

from attrs import evolve

from xllm.checkpoint.config import CheckpointConfig
from xllm.checkpoint.pooling import Pooling, declared_pooling
from xllm.checkpoint.retrieval import Labels, TextSettings, declared_labels, text_settings
from xllm.checkpoint.speech import SpeechTokens
from xllm.config import EngineConfig
from xllm.errors import CheckpointError
from xllm.models import families
from xllm.models.families.bert import TEXT_ENCODERS
from xllm.models.registry import architectures
from xllm.models.spec import CacheSpec, Design, ImageSpec, LayerSpec
from xllm.models.text_encoder import EncoderDesign

if TYPE_CHECKING:
    from xllm.models.via_transformers.definition import Definition


class Checkpoint(CheckpointConfig):
    """A checkpoint's settings, its architecture, and its model kind, such as llm or embedding."""

    def __init__(
        self,
        name: str,
        kind: str | None = None,
        model_impl: str = "auto",
        features: frozenset[str] | None = None,
        revision: str | None = None,
    ) -> None:
        """`features` are the backend's, if it is known."""
        super().__init__(name, revision)
        model_type = str(self.settings.get("model_type"))
        if self.gguf and model_impl == "transformers":
            raise CheckpointError(
                f"{name} is a GGUF model, which model_impl transformers cannot run"
            )
        known = {} if model_impl == "transformers" else architectures(built_in=families)
        is_encoder = model_type not in known and not self.settings.get("is_decoder")
        self.encoder = TEXT_ENCODERS.get(model_type) if is_encoder else None
        """The family of a text encoder, which has no `architecture`."""
        is_speech = model_type == "whisper"
        if model_impl == "native" and not (model_type in known or self.encoder or is_speech):
            native = {*known, *TEXT_ENCODERS, "whisper"}
            raise CheckpointError(
                f"{name} has model_type {model_type!r}, and model_impl is native; "
                f"these have a native definition: {', '.join(sorted(native))}"
            )

        self.architecture = known.get(model_type)
        """`None` for a model that runs through Transformers, by its `definition`."""
        if self.architecture and self.architecture.config_type:
            self.settings["model_type"] = self.architecture.config_type
        self.vision = self.architecture.vision if self.architecture else None
        self.labels: Labels | None = None
        """Of a classifier."""
        self.definition: Definition | None = None
        self.speech: SpeechTokens | None = None
        if self.encoder:
            self._open_encoder(kind, model_impl)
        elif is_speech:
            self._open_speech(kind, model_impl)
        else:
            self._open_decoder(kind, features)

    @classmethod
    def of(cls, config: EngineConfig, features: frozenset[str] | None = None) -> "Checkpoint":
        """The model that these settings name."""
        return cls(config.model, config.backend, config.model_impl, features, config.revision)

    def _open_decoder(self, kind: str | None, features: frozenset[str] | None) -> None:
        pooling = declared_pooling(self.location) or declared_pooling(self.base)
        if self.gguf:
            pooling = pooling or self.gguf.pooling
        vision = self.vision
        has_vision = vision is not None and vision.runs(self.settings)
        needed = vision.features(self.settings) if vision else frozenset()
        suits_backend = features is None or needed <= features
        generating_kind = "vlm" if has_vision and suits_backend else "llm"
        self.kind = kind or ("embedding" if pooling else generating_kind)
        self.pooling = (pooling or Pooling()) if self.kind == "embedding" else None

        if self.kind == "vlm" and not has_vision:
            model_type = self.settings.get("model_type")
            raise CheckpointError(
                f"{self.name} is of type {model_type}, which xllm runs without vision"
            )
        if self.settings.get("is_causal") is False:
            raise CheckpointError(
                f"{self.name} attends in both directions; xllm runs its type as causal only"
            )
        self.definition = None if self.architecture else self._definition()

    def _open_speech(self, kind: str | None, model_impl: str) -> None:
        if kind or model_impl == "transformers":
            raise CheckpointError(
                f"{self.name} is a speech model, whisper; leave backend and model_impl unset"
            )
        self.kind = "speech"
        self.pooling = None
        self.settings["max_position_embeddings"] = self.settings.get("max_target_positions")
        self.speech = SpeechTokens.of(self.config, self._generation)

    def _open_encoder(self, kind: str | None, model_impl: str) -> None:
        if kind not in (None, "embedding"):
            raise CheckpointError(f"{self.name} is a text encoder, so its kind cannot be {kind}")
        if model_impl == "transformers":
            raise CheckpointError(f"{self.name} is a text encoder; model_impl must be native")

        declared = partial(declared_pooling, is_encoder=True)
        pooling = declared(self.location) or declared(self.base)
        self.labels = None if kind or pooling else declared_labels(self)
        self.kind = "classifier" if self.labels else "embedding"
        mode = self.encoder_design.classifier.pooling if self.labels else "mean"
        self.pooling = pooling or Pooling((mode,), normalize=False)

        if self.adapter and self.adapter.classifies and not (self.labels or kind):
            raise CheckpointError(
                f"{self.name} adds a classifier that its base model lacks; merge it with PEFT first"
            )

    def _definition(self) -> "Definition":
        from xllm.models.via_transformers.definition import Definition

        return Definition(self, has_head=not self.pooling)

    def _needs_original_config(self) -> bool:
        if self.encoder:
            return False
        return self.kind == "vlm" or self.architecture not in families.xllm_architectures()

    @property
    def dtype(self) -> str:
        """Encoders are published in float32, but lose nothing that matters in 16 bits."""
        stored = super().dtype
        return "float16" if (self.encoder or self.speech) and stored != "bfloat16" else stored

    @cached_property
    def encoder_design(self) -> EncoderDesign:
        assert self.encoder is not None
        return self.encoder(self.text_config)

    @cached_property
    def text_settings(self) -> TextSettings:
        return text_settings(self)

    @cached_property
    def design(self) -> Design:
        assert self.architecture is not None, "a model that runs through Transformers has no design"
        return self.architecture.design(self.text_config)

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        images = self.images
        bidirectional = images.bidirectional_layers if images else ()
        return tuple(
            _bidirectional(layer) if index in bidirectional else layer
            for index, layer in enumerate(self.design.layer_specs())
        )

    @property
    def images(self) -> ImageSpec | None:
        """`None` if it is run without images."""
        return self.vision.spec(self.config) if self.vision and self.kind == "vlm" else None


def _bidirectional(layer: LayerSpec) -> LayerSpec:
    """A layer with a shared cache follows that cache's owner."""
    if not isinstance(layer.cache, CacheSpec):
        return layer
    return evolve(layer, cache=evolve(layer.cache, bidirectional=True))
