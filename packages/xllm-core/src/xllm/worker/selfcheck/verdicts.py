"""What the start-up check has found, kept on disk for as long as it holds."""

import hashlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import ModuleType

import importlib_metadata
import msgspec
import torch
from attrs import Factory, evolve, frozen
from packaging.requirements import Requirement

from xllm.backend import DiskCache
from xllm.backend.active import Backend
from xllm.backend.provider import Provider

_CORE = "xllm"
_CORE_FOLDERS = ("backend", "models", "worker")


@frozen
class Verdict:
    """Which of an op's kernels to use, and which are wrong."""

    chosen: list[tuple[int, str]] = Factory(list)
    """Each kernel with the number of rows from which it serves, rising. Empty if none is right."""
    wrong: dict[str, str] = Factory(dict)
    """Why, by name."""


class VerdictCache:
    """Verdicts by what was checked, for one device, runtime and set of plugins."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def read(self, subject: str) -> Verdict | None:
        payload = self._disk.read(subject)
        return None if payload is None else msgspec.json.decode(payload, type=Verdict)

    def write(self, subject: str, verdict: Verdict) -> None:
        self._disk.write(subject, msgspec.json.encode(verdict))

    @cached_property
    def _disk(self) -> DiskCache:
        backend = self._backend
        device = backend.providers[-1].plugin.detection.devices[backend.target.index]
        like_target = evolve(backend.target, index=0, device=torch.device("cpu"))
        plugins = [_describe(provider, backend) for provider in backend.providers]
        facts = device, like_target, torch.__version__, _digest(sys.modules[_CORE]), plugins
        return DiskCache("verdicts", repr(facts))


def _describe(provider: Provider, backend: Backend) -> object:
    """All about a plugin that can change what its ops compute."""
    plugin = provider.plugin
    runtime = provider.ask("runtime", target=backend.target) or {}
    code = sorted(_digest(package) for package in _packages(provider.implementations))
    return plugin.name, plugin.options, dict(runtime), _versions(plugin.distribution), code


def _packages(implementations: Iterable[object]) -> set[ModuleType]:
    """The top-level packages that define these modules and objects."""
    names = [
        each.__name__ if isinstance(each, ModuleType) else type(each).__module__
        for each in implementations
    ]
    packages = (sys.modules.get(name.partition(".")[0]) for name in names)
    return {package for package in packages if package and getattr(package, "__file__", None)}


@lru_cache(32)
def _digest(package: ModuleType) -> str:
    """Of its code, which changes without its version while a plugin is being written."""
    paths = [Path(str(package.__file__))]
    folders = [Path(folder) for folder in getattr(package, "__path__", ())]
    if package.__name__ == _CORE:
        folders = [folders[0] / name for name in _CORE_FOLDERS]
    for folder in folders:
        paths += sorted(path for path in folder.rglob("*.*") if path.parent.name != "__pycache__")

    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        if path.suffix == ".py":
            digest.update(path.read_bytes())
        else:  # a library may be huge
            status = path.stat()
            digest.update(repr((path.name, status.st_size, status.st_mtime)).encode())
    return digest.hexdigest()


def _versions(distribution: importlib_metadata.Distribution | None) -> list[str | None]:
    """Its own, and those of the packages that it may require."""
    if distribution is None:
        return []
    required = [Requirement(line).name for line in distribution.requires or ()]
    return [distribution.version, *map(_installed_version, required)]


@cache
def _installed_version(name: str) -> str | None:
    with suppress(importlib_metadata.PackageNotFoundError):
        return importlib_metadata.version(name)
    return None
