"""Find the installed plugins, and choose a backend and its extensions. Without torch."""

import os
import re
from collections.abc import Mapping
from typing import Any

import importlib_metadata
import pluggy
from attrs import Factory, evolve, frozen

from xllm.backend import hookspecs
from xllm.backend.device import API_VERSION, Detection, Extension
from xllm.console import log
from xllm.errors import BackendError, ConfigError, describe

PluginOptions = Mapping[str, Mapping[str, Any]]
"""For each plugin's name, its options."""

_BROKEN_PRIORITY = -100


@frozen
class Plugin:
    """An installed backend or extension."""

    name: str
    declared: Detection | Extension
    """What its `xllm_detect` returned."""
    module: object | None = None
    """`None` if the plugin is broken, which `declared.reason` then explains."""
    options: Mapping[str, Any] = Factory(dict)
    extensions: tuple["Plugin", ...] = ()
    """Of a chosen backend: those that run with it, the highest priority first."""
    distribution: Any = None
    """The `importlib_metadata.Distribution` that names it."""

    @property
    def detection(self) -> Detection:
        """For a backend only."""
        assert isinstance(self.declared, Detection)
        return self.declared

    def parsed_options(self) -> object:
        """An instance of the class that it declares for its options, if it has one."""
        if self.declared.options is None:
            if self.options:
                raise ConfigError(f"plugin_options: {self.name} takes no options")
            return None
        try:
            return self.declared.options(**self.options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"plugin_options of {self.name}: {error}") from error

    def storage_dtype(self, asked: str, checkpoint_dtype: str) -> str:
        """What a backend makes of the `dtype` setting."""
        capabilities = self.detection.capabilities
        dtypes = capabilities.dtypes
        if asked == "auto":
            is_wasteful = checkpoint_dtype == "float32" and not capabilities.on_host
            is_usable = checkpoint_dtype in dtypes and not is_wasteful
            return capabilities.auto_dtype or (checkpoint_dtype if is_usable else dtypes[0])
        if asked not in dtypes:
            raise ConfigError(
                f"backend {self.name} has no dtype {asked}; it has {', '.join(dtypes)}"
            )
        return asked

    def prepare(self, dtype: str) -> None:
        """Let a backend begin its slow work, for weights of this storage type."""
        plugin_manager(self.module).hook.xllm_prepare(options=self.parsed_options(), dtype=dtype)


def plugin_manager(plugin: object) -> pluggy.PluginManager:
    """A manager that holds only this plugin, and has checked its hooks' names and arguments."""
    manager = pluggy.PluginManager("xllm")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    return manager


def discover() -> list[Plugin]:
    """Every installed plugin, the highest priority first."""
    plugins = [_detect(entry) for entry in importlib_metadata.entry_points(group="xllm")]
    return sorted(plugins, key=lambda plugin: (-plugin.declared.priority, plugin.name))


def select(
    plugins: list[Plugin],
    device: str | None = None,
    extensions: str = "",
    options: PluginOptions | None = None,
) -> tuple[Plugin, int]:
    """The backend and device index for `NAME[:INDEX]`, for `XLLM_DEVICE`, or else the best.

    `extensions` lists those to add, and after a minus sign those to leave out.
    """
    device = device or os.environ.get("XLLM_DEVICE") or "auto"
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", device.strip())
    if match is None:
        raise BackendError(f"device {device!r} is not of the form NAME or NAME:INDEX")
    name = match[1]
    index = int(match[2] or 0)

    options = options or {}
    if unknown := options.keys() - {plugin.name for plugin in plugins}:
        raise ConfigError(f"plugin_options: no plugin named {min(unknown)!r} is installed")
    plugins = [evolve(plugin, options=options.get(plugin.name, {})) for plugin in plugins]

    backends = [plugin for plugin in plugins if isinstance(plugin.declared, Detection)]
    backend = _best(backends) if name == "auto" else _named(backends, name, "backend")
    count = len(backend.detection.devices)
    if index >= count:
        raise BackendError(f"backend {backend.name} has {count} device(s), so no index {index}")
    return evolve(backend, extensions=_extensions(plugins, backend.name, extensions)), index


def _best(backends: list[Plugin]) -> Plugin:
    for plugin in backends:
        if plugin.module is None:
            reason = plugin.declared.reason
            log.warning("skipping a broken backend", backend=plugin.name, reason=reason)
    for plugin in backends:
        if plugin.detection.available:
            return plugin
        if plugin.detection.hardware_present:
            raise BackendError(
                f"found {plugin.name} hardware but cannot use it: {plugin.detection.reason} "
                "(to run without it, name another backend with --device)"
            )
    raise BackendError("no backend is available; `xllm devices` shows why")


def _named(plugins: list[Plugin], name: str, kind: str) -> Plugin:
    plugin = next((plugin for plugin in plugins if plugin.name.lower() == name.lower()), None)
    if plugin is None:
        names = ", ".join(plugin.name for plugin in plugins if plugin.module) or "none"
        raise BackendError(f"no {kind} named {name!r} is installed; there are: {names}")
    if not plugin.declared.available:
        raise BackendError(f"{kind} {name} is not available: {plugin.declared.reason}")
    return plugin


def _extensions(plugins: list[Plugin], backend: str, asked: str) -> tuple[Plugin, ...]:
    words = [word.strip() for word in asked.split(",") if word.strip()]
    candidates = [p for p in plugins if isinstance(p.declared, Extension) or p.module is None]
    left_out = {word[1:].lower() for word in words if word.startswith("-")}
    added = [_named(candidates, word, "extension") for word in words if not word.startswith("-")]

    chosen = []
    for plugin in candidates:
        declared = plugin.declared
        if not isinstance(declared, Extension) or plugin.name.lower() in left_out:
            continue
        fits = declared.extends in (None, backend)
        if plugin in added and not fits:
            raise BackendError(f"extension {plugin.name} is for {declared.extends}, not {backend}")
        if plugin in added or (fits and declared.automatic and declared.available):
            chosen.append(plugin)
    return tuple(chosen)


def _detect(entry: importlib_metadata.EntryPoint) -> Plugin:
    try:
        module = entry.load()
        version = getattr(module, "API_VERSION", None)
        if version != API_VERSION:
            raise BackendError(
                f"built for plugin API version {version}, but this xllm has version {API_VERSION}"
            )
        declared = plugin_manager(module).hook.xllm_detect()
        if not isinstance(declared, Detection | Extension):
            raise BackendError("it has no xllm_detect that returns a Detection or an Extension")
    except (Exception, SystemExit) as error:
        return Plugin(entry.name, Detection(priority=_BROKEN_PRIORITY, reason=describe(error)))
    return Plugin(entry.name, declared, module, distribution=entry.dist)
