"""Compiling with numba for the host, once for each machine."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from xllm import backend
from xllm_cpu import machine
from xllm_cpu.jit.disk_cache import DiskCache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "_nrt": False}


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


def _version() -> str:
    """All that shapes a kernel's machine code: the CPU, the compilers and this package's source."""
    source = hashlib.sha256()
    for path in sorted(Path(machine.__file__).parent.rglob("*.py*")):
        if path.parent.name != "__pycache__":
            source.update(path.read_bytes())

    cpu = machine.CPU_NAME, machine.FEATURES, numba.config.CPU_NAME, numba.config.CPU_FEATURES
    tile = machine.WIDTH, machine.TILE_ROWS, machine.PAIR_PRODUCT
    compilers = sys.platform, sys.version_info[:2], numba.__version__, llvmlite.__version__
    return repr((cpu, tile, compilers, int(numba.config.OPT), source.hexdigest()))


# The source is read now, beside its import: an upgrade may replace it under a running process.
_disk_cache = DiskCache(_version())
_libraries: list[Any] = []
"""The loaded machine code, kept alive."""


@cache
def native(body: Callable[..., None], *argument_types: Any) -> int:
    """The address of `body` as a C function, from the disk cache if it is there.

    numba's own cache is not used: it trusts its files, and needs a folder that it can write to.
    """
    key = f"{body.__module__}.{body.__qualname__}{argument_types}"
    with global_compiler_lock:
        payload = _disk_cache.read(key)
        if payload is None:
            compiled = numba.cfunc(numba.void(*argument_types), **_OPTIONS)(body)
            symbol = compiled.native_name
            library = compiled._library
            _disk_cache.write(key, pickle.dumps((symbol, library.serialize_using_object_code())))
        else:
            symbol, object_code = pickle.loads(payload)
            context = cpu_target.target_context
            context.refresh()  # defines the runtime's symbols, which the code may refer to
            library = context.codegen().unserialize_library(object_code)

        _libraries.append(library)
        return int(library.get_pointer_to_function(symbol))
