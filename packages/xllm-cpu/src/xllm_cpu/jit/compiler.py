"""Compile for the host, once per machine."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import platformdirs
from numba.extending import register_jitable

from xllm import backend
from xllm_cpu import machine

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}
_config_lock = threading.Lock()


def function(body: F) -> F:
    """A function that kernels call. It is compiled into each of them."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(body))


def inlined(body: F) -> F:
    """A `function` that numba pastes into its caller.

    LLVM compiles each `function` with all that it calls, so this saves compiling the register tile
    once more for each function on the way to it.
    """
    return cast(F, numba.njit(inline="always", **_OPTIONS)(body))


ceil_div: Callable[[int, int], int] = register_jitable(**_OPTIONS)(backend.ceil_div)
"""The plugin API's, made callable in kernels too."""


@cache
def native(body: Callable[..., None], *arguments: Any) -> int:
    """The address of a C function with these argument types, from the disk cache if it is there."""
    with _config_lock:
        # numba has no cache folder per function; it reads this one when a function is declared.
        theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder())
        try:
            return numba.cfunc(numba.void(*arguments), cache=True, **_OPTIONS)(body).address
        finally:
            numba.config.CACHE_DIR = theirs


@cache
def _cache_folder() -> Path:
    """numba notices changes to a function's own file only, so the name covers all the others."""
    facts = (
        machine.CPU_NAME,
        machine.FEATURES,
        machine.WIDTH,
        machine.TILE_ROWS,
        machine.PAIR_PRODUCT,
        numba.__version__,
        llvmlite.__version__,
    )
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(Path(machine.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return platformdirs.user_cache_path("xllm") / "cpu" / digest.hexdigest()[:16]
