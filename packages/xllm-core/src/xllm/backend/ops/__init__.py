"""The ops that models are written in. A file has one op's spec, reference and conformance cases.

To add an op, add a file with a subclass of `OpSpec`. Models make it with `Backend.make`, plugins
serve it at `xllm_op`, and the conformance kit finds it here.

Activations are `[rows, width]`, with contiguous rows that may be strided. Callers use an op's
return value. A norm may overwrite its residual, and RoPE and a plain activation their inputs; other
ops leave theirs alone.
Between ops, models use views, `reshape`, `cat`, `+`, and `*` by a number.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from xllm.backend.op import OpSpec


def modules() -> list[ModuleType]:
    """Every file here, imported."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [importlib.import_module(f"{__name__}.{name}") for name in names]


def specs() -> list[type[OpSpec[Any]]]:
    """Every kind of op that is defined here."""
    return [
        value
        for module in modules()
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, OpSpec)
        and value.__module__ == module.__name__
    ]
