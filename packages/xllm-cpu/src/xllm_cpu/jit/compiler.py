"""Compiling with numba for the host, once for each machine."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import infer_global

from xllm import backend
from xllm_cpu import machine
from xllm_cpu.jit import pipeline

F = TypeVar("F", bound=Callable[..., Any])

_PATIENCE_SECONDS = 20
"""How long to wait for a kernel that another process is compiling. That one may be stopped."""
_START_MARK = "started"

_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": pipeline.Frontend,
}


def function(body: F) -> F:
    """A function that kernels call. It is compiled into each of them."""
    return cast(F, numba.njit(**_OPTIONS)(body))


def inlined(body: F) -> F:
    """A `function` that is always pasted into its caller, where constant arguments fold."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(body))


ceil_div = backend.ceil_div
"""The plugin API's, made callable in kernels too."""
_ceil_div_in_kernels = inlined(ceil_div)  # numba refers to it only weakly
infer_global(ceil_div, numba.typeof(_ceil_div_in_kernels))


def _version() -> str:
    """All that shapes a kernel's machine code: the CPU, the compilers and this package's source."""
    source = hashlib.sha256()
    for path in sorted(Path(machine.__file__).parent.rglob("*.py*")):
        if path.parent.name != "__pycache__":
            source.update(path.read_bytes())

    cpu = machine.CPU_NAME, machine.FEATURES
    tile = machine.WIDTH, machine.TILE_ROWS, machine.PAIR_PRODUCT, machine.BYTE_DOT, machine.HAS_AMX
    compilers = sys.platform, sys.version_info[:2], numba.__version__, llvmlite.__version__
    return repr((cpu, tile, compilers, source.hexdigest()))


# The source is read now, beside its import: an upgrade may replace it under a running process.
_disk_cache = backend.DiskCache("cpu", _version())
_loaded: list[object] = []
"""The machine code, kept alive."""


@cache
def native(body: Callable[..., None], *by_value: Any, in_memory: tuple[Any, ...] = ()) -> int:
    """The address of `body` as a C function, from the disk cache if it is there.

    The function takes arguments of the types `by_value`, and then a pointer to those `in_memory`.
    numba's own cache is not used: it trusts its files, and needs a folder that it can write to.
    """
    key = _key(body, by_value, in_memory)
    with global_compiler_lock:
        code = _disk_cache.read(key)
        if code is None:
            with _disk_cache.claim(key, _PATIENCE_SECONDS):
                code = _cached_code(body, by_value, in_memory)

        address, owner = pipeline.load(code)
        _loaded.append(owner)
        return address


def precompile(body: Callable[..., None], *by_value: Any, in_memory: tuple[Any, ...] = ()) -> None:
    """Put what `native` will need into the disk cache, unless another process is doing so."""
    key = _key(body, by_value, in_memory)
    with global_compiler_lock, _disk_cache.claim(key, patience=0) as is_claimed:
        if is_claimed:
            _cached_code(body, by_value, in_memory)


def note_start() -> bool:
    """Leave a mark in the disk cache. Returns whether it is the first, and could be written."""
    if _disk_cache.read(_START_MARK) is not None:
        return False
    _disk_cache.write(_START_MARK, b"")
    return _disk_cache.read(_START_MARK) is not None


def _key(body: Callable[..., None], by_value: tuple[Any, ...], in_memory: tuple[Any, ...]) -> str:
    return f"{body.__module__}.{body.__qualname__}{by_value}{in_memory}"


def _cached_code(
    body: Callable[..., None], by_value: tuple[Any, ...], in_memory: tuple[Any, ...]
) -> bytes:
    key = _key(body, by_value, in_memory)
    code = _disk_cache.read(key)
    if code is None:
        code = object_code(body, by_value, in_memory)
        _disk_cache.write(key, code)
    return code


def object_code(
    body: Callable[..., None], by_value: tuple[Any, ...], in_memory: tuple[Any, ...]
) -> bytes:
    dispatcher: Any = function(body)
    lowered = dispatcher.get_compile_result(numba.void(*by_value, *in_memory))
    return pipeline.object_code(pipeline.entry_program(lowered, len(by_value)))
