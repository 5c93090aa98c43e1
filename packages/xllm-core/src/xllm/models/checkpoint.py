"""A checkpoint's configuration."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from xllm.config import dtype_name
from xllm.errors import CheckpointError, RequestError, describe
from xllm.models.locate import Location
from xllm.params import NEUTRAL, SamplingParams


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {describe(error)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


class Checkpoint:
    """Opening one fetches no weights, so that a model which cannot run is refused before they download."""

    def __init__(self, name: str) -> None:
        self.name, self.location = name, Location(name)
        self.folder = self.location.folder
        if not (self.folder / "config.json").exists():
            raise CheckpointError(f"{name} has no config.json, so it is not a Transformers checkpoint")
        self._settings = read_json(self.folder / "config.json")
        self.model_type = str(self._settings.get("model_type"))
        if scheme := self._settings.get("quantization_config"):
            method = scheme.get("quant_method", "an unnamed scheme")
            raise CheckpointError(f"{name} is quantized with {method}; xllm reads unquantized weights only")
        generation = self.folder / "generation_config.json"
        self._generation = read_json(generation) if generation.exists() else {}

    @cached_property
    def config(self) -> Any:
        """Transformers' config, which fills in defaults and brings older spellings up to date."""
        try:
            return AutoConfig.for_model(**self._settings)
        except Exception as error:
            raise CheckpointError(f"the config.json of {self.name} is invalid: {describe(error)}") from error

    @property
    def dtype(self) -> str:
        return dtype_name(self.config.dtype)

    @property
    def eos_tokens(self) -> frozenset[int]:
        listed = self._generation.get("eos_token_id"), self._settings.get("eos_token_id")
        return frozenset(t for ids in listed for t in (ids if isinstance(ids, list) else [ids]) if t is not None)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        defaults = {name: value for name in NEUTRAL if (value := self._generation.get(name)) is not None}
        if self._generation.get("do_sample") is False:
            defaults["temperature"] = 0.0
        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise CheckpointError(f"the generation_config.json of {self.name} is invalid: {error}") from error
        return defaults
