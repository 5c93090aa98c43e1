"""The hook through which models are registered, by xllm and by other packages alike."""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy
from attrs import frozen

from xllm.models.spec import Design
from xllm.models.vision import Vision

hookimpl = pluggy.HookimplMarker("xllm.models")


@frozen
class Architecture:
    model_type: str
    """As in `config.json`."""
    design: Callable[[Any], Design]
    """From Transformers' config of the text model."""
    vision: type[Vision] | None = None


@pluggy.HookspecMarker("xllm.models")
def xllm_architectures() -> Iterable[Architecture]:
    """Return the architectures that this package adds.

    Called on each module in the entry-point group `xllm.models` whenever a checkpoint is opened.
    Another package's architecture replaces a built-in one of the same type.
    """
    return ()
