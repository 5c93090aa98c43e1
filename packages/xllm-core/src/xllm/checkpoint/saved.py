"""What Transformers makes of a checkpoint's small files, saved for the next start.

Importing Transformers takes longer than loading a small model, so a warm start does without it.
"""

import hashlib
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from importlib_metadata import version

from xllm.backend.disk_cache import DiskCache

_LIBRARIES = ("transformers", "tokenizers", "torch")


class SavedConfig:
    """A Transformers config's plain settings. For anything else it turns to the original."""

    def __init__(self, contents: dict[str, Any], key: object, original: Callable[[], Any]) -> None:
        vars(self).update(contents["settings"])
        self.dtype = contents["dtype"] and getattr(torch, contents["dtype"])
        self._contents = contents
        self._key = key
        self._original = original

        self._text_config = self
        if contents["text"]:
            self._text_config = SavedConfig(
                contents["text"], [key, "text"], lambda: original().get_text_config()
            )

    @classmethod
    def of(cls, settings: dict[str, Any], original: Callable[[], Any]) -> "SavedConfig":
        """`original` gives the config that Transformers makes of these settings, if need be."""
        return cls(_saved(_contents_of, settings, original), settings, original)

    def get_text_config(self) -> "SavedConfig":
        return self._text_config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._contents["names"]:
            raise AttributeError(f"the model's config has no {name}")
        return getattr(self._original(), name)


def is_own_setting(config: Any, name: str) -> bool:
    """Whether the config's class knows it. config.json may have kept another family's too."""
    if isinstance(config, SavedConfig):
        return name in config._contents["own_names"]
    return hasattr(type(config)(), name)


def derived(compute: Callable[[Any], Any], config: Any, *inputs: object) -> Any:
    """`compute` of Transformers' own config, which is saved if `config` is.

    `inputs` stand for all else that the result depends on. They and the result must be JSON.
    """
    if not isinstance(config, SavedConfig):
        return compute(config)
    return _saved(compute, [config._key, inputs], config._original)


def _saved(compute: Callable[[Any], Any], key: object, config: Callable[[], Any]) -> Any:
    source = hashlib.sha256(Path(inspect.getfile(compute)).read_bytes()).hexdigest()
    entry = json.dumps([source, compute.__name__, key])

    content = _disk_cache().read(entry)
    if content is None:
        content = json.dumps(compute(config())).encode()
        _disk_cache().write(entry, content)
    return json.loads(content)


@cache
def _disk_cache() -> DiskCache:
    return DiskCache("checkpoints", repr(list(map(version, _LIBRARIES))))


def _contents_of(config: Any) -> dict[str, Any]:
    settings = {}
    for name in [*vars(config), *config.attribute_map]:
        with suppress(Exception):  # what cannot be saved is read from the original
            value = getattr(config, name)
            if not name.startswith("_") and json.loads(json.dumps(value)) == value:
                settings[name] = value

    text = config.get_text_config()
    return {
        "settings": {"model_type": config.model_type, **settings},
        "dtype": config.dtype and str(config.dtype).removeprefix("torch."),
        "names": _names(config),
        "own_names": _names(type(config)()) if text is config else [],
        "text": None if text is config else _contents_of(text),
    }


def _names(config: Any) -> list[str]:
    return [*dir(config), *config.attribute_map]
