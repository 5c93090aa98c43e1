"""`xllm serve --config FILE`: flags in YAML, and a list of models with flags of their own."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import fields_dict

from xllm.errors import ConfigError, describe
from xllm.server.settings import FOR_EACH_MODEL, ServerConfig


def apply_config(
    parser: argparse.ArgumentParser, argv: Sequence[str], given: argparse.Namespace
) -> argparse.Namespace:
    """The arguments of the first model, with those of each of the file's models as `entries`.

    A model's own settings win over the command line's, and those over the file's shared ones.
    """
    shared = _read(given.config)
    entries = shared.pop("models", None) or []
    if "model" in shared:
        entries = [shared.pop("model"), *entries]
    if not isinstance(entries, list):
        raise ConfigError(f"models must be a list, in {given.config}")

    command, *typed = argv
    words = [command, *_as_flags(shared), *typed]
    common = parser.parse_args(words)
    if given.model or given.model_flag or not entries:
        return common

    each = [parser.parse_args([*words, *_as_flags(_as_settings(entry))]) for entry in entries]
    for name in fields_dict(ServerConfig).keys() - FOR_EACH_MODEL:
        if any(getattr(own, name) != getattr(common, name) for own in each):
            raise ConfigError(f"{name} is a setting of the whole server, and not of one model")
    each[0].entries = each
    return each[0]


def _read(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {describe(error)}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold settings, as lines of NAME: VALUE")
    return settings


def _as_settings(entry: object) -> dict[str, Any]:
    settings = entry if isinstance(entry, dict) else {"model": entry}
    if not isinstance(settings.get("model"), str):
        raise ConfigError("each of the models must be a name, or settings with `model: NAME`")
    return settings


def _as_flags(settings: dict[str, Any]) -> Iterator[str]:
    for name, values in settings.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, dict):
                yield f"--{name}={json.dumps(value, default=str)}"
            elif value is not None:
                yield f"--{name}={value}"
