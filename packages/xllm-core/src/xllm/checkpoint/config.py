"""What a checkpoint's JSON files say about it."""

import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xllm.checkpoint.adapter import ADAPTER_CONFIG, Adapter
from xllm.checkpoint.hub import Location, read_json
from xllm.checkpoint.names import tensor_key
from xllm.checkpoint.quantized_formats import Scheme
from xllm.checkpoint.saved import SavedConfig
from xllm.checkpoint.tensor_files import TensorFiles, has_weights, hash_of, weight_files
from xllm.config import dtype_name
from xllm.errors import CheckpointError, RequestError, describe
from xllm.params import NEUTRAL, SamplingParams

if TYPE_CHECKING:
    from xllm.checkpoint.gguf.checkpoint import GgufCheckpoint

_FILES_THAT_SHAPE_OUTPUT = ("tokenizer*.json", "chat_template.*", "generation_config.json")


class CheckpointConfig:
    """The settings of a model, or of an adapter and its base model.

    Making one fetches none of the model's weights, so what cannot run is refused before they load.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.location = Location(name, revision)
        self.folder = self.location.folder
        self.adapter = Adapter(self.location) if (self.folder / ADAPTER_CONFIG).exists() else None
        self.base = _base_of(self.adapter, self.location) if self.adapter else self.location
        """Where config.json and the model's weights are."""

        self.gguf = _open_gguf(self.base.folder) if self.base.folder.is_file() else None
        self.settings = self.gguf.settings if self.gguf else _read_settings(self.base)
        quantization = self.settings.get("quantization_config")
        self.scheme = Scheme(self.base.name, quantization) if quantization else None

        generation = self.folder_with("generation_config.json") / "generation_config.json"
        self._generation = read_json(generation) if generation.exists() else {}
        if self.gguf and not self._generation:
            self._generation = self.gguf.generation

    @property
    def quantized_bits(self) -> int | None:
        """About how many a weight takes, if the checkpoint is quantized."""
        if self.gguf:
            return self.gguf.quantized_bits
        return 8 if self.scheme else None

    def folder_with(self, pattern: str) -> Path:
        """The adapter's folder if it has such a file, and otherwise the base model's."""
        return self.folder if any(self.folder.glob(pattern)) else self.base.folder

    @cached_property
    def config(self) -> Any:
        """Transformers' config, with the vocabulary of an adapter that has resized it."""
        if not (self.adapter and self.adapter.vocab_size):
            return self._base_config
        config = copy.deepcopy(self._original_config)
        config.get_text_config().vocab_size = self.adapter.vocab_size
        return config

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def base_vocab_size(self) -> int:
        return int(self._base_config.get_text_config().vocab_size)

    @property
    def tied(self) -> bool:
        """Whether the config ties the head to the embedding. The stored tensors may not."""
        configs = (self.config, self.text_config)
        return any(getattr(config, "tie_word_embeddings", False) for config in configs)

    @property
    def dtype(self) -> str:
        return dtype_name(self.config.dtype or self.text_config.dtype)

    @property
    def stated_dtype(self) -> str:
        """A guess at `dtype` from config.json alone, which is quick since it imports nothing."""
        return str(self.settings.get("dtype") or self.settings.get("torch_dtype"))

    @property
    def eos_tokens(self) -> frozenset[int]:
        tokens: set[int | None] = set()
        names_any = "eos_token_id" in self._generation | self.settings
        text_settings = {} if names_any else self.settings.get("text_config") or {}
        for source in (self._generation, self.settings, text_settings):
            listed = source.get("eos_token_id")
            tokens.update(listed if isinstance(listed, list) else [listed])
        return frozenset(token for token in tokens if token is not None)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        generation = self._generation
        defaults = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
        if generation.get("do_sample") is False:
            defaults["temperature"] = 0.0

        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise CheckpointError(
                f"the generation_config.json of {self.name} is invalid: {error}"
            ) from error
        return defaults

    @cached_property
    def tensor_files(self) -> TensorFiles:
        """The base model's weights, which are downloaded now."""
        if self.gguf:
            return self.gguf.tensors
        paths = weight_files(self.base, self.settings.get("transformers_weights"))
        return TensorFiles(paths, tensor_key)

    def digest(self, *, weights: bool = True) -> str:
        """A hash of all that makes this model, wherever it is kept. Reads every weight."""
        texts = [
            path.read_text("utf-8-sig", errors="replace")
            for folder in dict.fromkeys([self.base.folder, self.folder])
            for pattern in _FILES_THAT_SHAPE_OUTPUT
            for path in sorted(folder.glob(pattern))
        ]
        if self.gguf:
            texts.append(self.gguf.digest)
        return hash_of(
            self.settings,
            texts,
            self.tensor_files.digest() if weights else None,
            self.adapter.digest() if self.adapter else None,
        )

    @cached_property
    def _base_config(self) -> Any:
        if self._needs_original_config():
            return self._original_config
        return SavedConfig.of(self.settings, lambda: self._original_config)

    def _needs_original_config(self) -> bool:
        """Whether code that is not xllm's own will see the config."""
        return True

    @cached_property
    def _original_config(self) -> Any:
        """Transformers fills in defaults, and brings older spellings up to date."""
        from transformers import AutoConfig

        settings = copy.deepcopy(self.settings)
        settings.pop("quantization_config", None)
        try:
            return AutoConfig.for_model(**settings)
        except Exception as error:
            raise CheckpointError(
                f"the config.json of {self.base.name} is invalid: {describe(error)}"
            ) from error


def _open_gguf(path: Path) -> "GgufCheckpoint":
    from xllm.checkpoint.gguf.checkpoint import GgufCheckpoint  # only this format needs its package

    return GgufCheckpoint(path)


def _base_of(adapter: Adapter, location: Location) -> Location:
    """The model in the adapter's own folder, or else the one that it names.

    As in Transformers, weights beside an adapter on the hub are not its base: many are merged.
    """
    folder = location.folder
    if location.local and (folder / "config.json").exists() and has_weights(folder):
        return location
    if not adapter.base_name:
        raise CheckpointError(
            f"the adapter {adapter.name} names no base model; "
            f"set base_model_name_or_path in its {ADAPTER_CONFIG}"
        )

    try:
        base = Location(str(adapter.base_name), adapter.base_revision)
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot open the base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.name}: "
            f"{error}"
        ) from error
    if (base.folder / ADAPTER_CONFIG).exists() and not base.folder.samefile(folder):
        raise CheckpointError(
            f"the base model of {adapter.name}, {base.name}, has an adapter too; xllm merges one"
        )
    return base


def _read_settings(location: Location) -> dict[str, Any]:
    name = location.name
    if (location.folder / "model_index.json").exists():
        raise CheckpointError(
            f"{name} is a diffusion pipeline; "
            "xllm runs language, vision-language and embedding models"
        )
    if not (location.folder / "config.json").exists():
        example = "the path of a file" if location.local else f"a tag, as in {name}:Q4_K_M"
        raise CheckpointError(
            f"{name} has no config.json, so it is not a Transformers checkpoint; "
            f"for GGUF, give {example}"
        )
    return read_json(location.folder / "config.json")
