"""Which architecture runs a checkpoint."""

import importlib_metadata
import pluggy

from xllm.console import log
from xllm.errors import CheckpointError, describe
from xllm.models import architecture, families
from xllm.models.architecture import Architecture


def find(name: str, model_type: str) -> Architecture:
    known = {each.model_type: each for each in _offered(families)}
    for entry in importlib_metadata.entry_points(group="xllm.models"):
        try:
            known |= {each.model_type: each for each in _offered(entry.load())}
        except Exception as error:
            log.warning("skipping a broken model plugin", plugin=entry.name, reason=describe(error))
    if model_type not in known:
        raise CheckpointError(
            f"{name} has model_type {model_type!r}; xllm runs: {', '.join(sorted(known))}"
        )
    return known[model_type]


def _offered(module: object) -> list[Architecture]:
    manager = pluggy.PluginManager("xllm.models")
    manager.add_hookspecs(architecture)
    manager.register(module)
    manager.check_pending()
    return [each for offered in manager.hook.xllm_architectures() for each in offered]
