"""A checkpoint's configuration."""

import copy
from functools import cached_property
from typing import Any

from transformers import AutoConfig

from xllm.checkpoint.hub import Location, read_json
from xllm.checkpoint.pooling import Pooling, declared_pooling
from xllm.checkpoint.quantized_formats import Scheme
from xllm.config import dtype_name
from xllm.errors import CheckpointError, RequestError, describe
from xllm.models import registry
from xllm.params import NEUTRAL, SamplingParams


class Checkpoint:
    """Opening one fetches no weights, so that a model which cannot run is refused before they download."""

    def __init__(self, name: str, kind: str | None = None) -> None:
        self.name, self.location = name, Location(name)
        self.folder = self.location.folder
        if (self.folder / "model_index.json").exists():
            raise CheckpointError(
                f"{name} is a diffusion pipeline; xllm runs language, vision-language and embedding models"
            )
        if not (self.folder / "config.json").exists():
            raise CheckpointError(
                f"{name} has no config.json, so it is not a Transformers checkpoint"
            )
        self.settings = read_json(self.folder / "config.json")
        self.architecture, declared = (
            registry.find(name, str(self.settings.get("model_type"))),
            declared_pooling(self.location),
        )
        self.kind = kind or (
            "embedding" if declared else "vlm" if self.architecture.vision else "llm"
        )
        self.pooling = (declared or Pooling()) if self.kind == "embedding" else None
        if self.kind == "vlm" and not self.architecture.vision:
            raise CheckpointError(
                f"{name} is of type {self.architecture.model_type}, which xllm runs without vision"
            )
        if self.settings.get("is_causal") is False:
            raise CheckpointError(
                f"{name} attends in both directions; xllm runs causal decoders only"
            )
        quantization = self.settings.pop("quantization_config", None)
        self.scheme = Scheme(name, quantization) if quantization else None
        generation = self.folder / "generation_config.json"
        self._generation = read_json(generation) if generation.exists() else {}

    @cached_property
    def config(self) -> Any:
        """Transformers' config, which fills in defaults and brings older spellings up to date."""
        try:
            return AutoConfig.for_model(**copy.deepcopy(self.settings))
        except Exception as error:
            raise CheckpointError(
                f"the config.json of {self.name} is invalid: {describe(error)}"
            ) from error

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def tied(self) -> bool:
        return any(
            getattr(config, "tie_word_embeddings", False)
            for config in (self.config, self.text_config)
        )

    @property
    def dtype(self) -> str:
        return dtype_name(self.config.dtype or self.text_config.dtype)

    @property
    def eos_tokens(self) -> frozenset[int]:
        listed = self._generation.get("eos_token_id"), self.settings.get("eos_token_id")
        return frozenset(
            t for ids in listed for t in (ids if isinstance(ids, list) else [ids]) if t is not None
        )

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        defaults = {
            name: value for name in NEUTRAL if (value := self._generation.get(name)) is not None
        }
        if self._generation.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise CheckpointError(
                f"the generation_config.json of {self.name} is invalid: {error}"
            ) from error
        return defaults
