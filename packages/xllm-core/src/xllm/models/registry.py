"""Which architecture runs a checkpoint. xllm and other packages register theirs by one hook."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import importlib_metadata
import pluggy
from attrs import frozen

from xllm.console import log
from xllm.errors import describe
from xllm.models.spec import Design
from xllm.models.vision import Vision

_GROUP = "xllm.models"

hookimpl = pluggy.HookimplMarker(_GROUP)


@frozen
class Architecture:
    """A type of model that xllm can run."""

    model_type: str
    """As in `config.json`."""
    design: Callable[[Any], Design]
    """From Transformers' config of the text model."""
    vision: type[Vision] | None = None
    config_type: str | None = None
    """If Transformers lacks this type: the one whose config class reads its `config.json`."""


@pluggy.HookspecMarker(_GROUP)
def xllm_architectures() -> Iterable[Architecture]:
    """Return the architectures that this package adds.

    Called on each module in the entry-point group `xllm.models` whenever a checkpoint is opened.
    Another package's architecture replaces a built-in one of the same type.
    """
    return ()


def architectures(built_in: object) -> dict[str, Architecture]:
    """By `model_type`: those of the installed plugins, and the others of the module `built_in`."""
    known = _offered(built_in)
    for entry in importlib_metadata.entry_points(group=_GROUP):
        try:
            known |= _offered(entry.load())
        except Exception as error:
            log.warning("skipping a broken model plugin", plugin=entry.name, reason=describe(error))
    return known


def _offered(plugin: object) -> dict[str, Architecture]:
    manager = pluggy.PluginManager(_GROUP)
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(plugin)
    manager.check_pending()
    answers = manager.hook.xllm_architectures()
    return {each.model_type: each for answer in answers for each in answer}
