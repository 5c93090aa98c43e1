"""Find the installed backends and choose one. Nothing here imports torch."""

import os
import re

import importlib_metadata
import pluggy
from attrs import frozen

from xllm.backend import hookspecs
from xllm.backend.device import API_VERSION, Detection
from xllm.console import log
from xllm.errors import BackendError, describe


@frozen
class Plugin:
    name: str
    detection: Detection
    module: object | None = None
    """`None` if the plugin is broken, which `detection.reason` then explains."""


def plugin_manager(*plugins: object) -> pluggy.PluginManager:
    """A manager that holds only these, and has checked their hooks' names and arguments."""
    manager = pluggy.PluginManager("xllm")
    manager.add_hookspecs(hookspecs)
    for plugin in plugins:
        manager.register(plugin)
    manager.check_pending()
    return manager


def discover() -> list[Plugin]:
    """Every installed plugin, the highest priority first."""
    plugins = [_detect(entry) for entry in importlib_metadata.entry_points(group="xllm")]
    return sorted(plugins, key=lambda plugin: (-plugin.detection.priority, plugin.name))


def select(plugins: list[Plugin], device: str | None = None) -> tuple[Plugin, int]:
    """The plugin and device index for `NAME[:INDEX]`, for `XLLM_DEVICE`, or else the best available."""
    device = device or os.environ.get("XLLM_DEVICE") or "auto"
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", device.strip())
    if match is None:
        raise BackendError(f"device {device!r} is not of the form NAME or NAME:INDEX")
    plugin, index = (
        _best(plugins) if match[1] == "auto" else _named(plugins, match[1]),
        int(match[2] or 0),
    )
    if index >= len(plugin.detection.devices):
        raise BackendError(
            f"backend {plugin.name} has {len(plugin.detection.devices)} device(s), so no index {index}"
        )
    return plugin, index


def _best(plugins: list[Plugin]) -> Plugin:
    for plugin in plugins:
        if plugin.module is None:
            log.warning(
                "skipping a broken backend", backend=plugin.name, reason=plugin.detection.reason
            )
    for plugin in plugins:
        if plugin.detection.available:
            return plugin
        if plugin.detection.hardware_present:
            raise BackendError(
                f"found {plugin.name} hardware but cannot use it: {plugin.detection.reason} "
                "(to run without it, name another backend with --device)"
            )
    raise BackendError("no backend is available; `xllm devices` shows why")


def _named(plugins: list[Plugin], name: str) -> Plugin:
    plugin = next((plugin for plugin in plugins if plugin.name.lower() == name.lower()), None)
    if plugin is None:
        raise BackendError(
            f"no backend named {name!r} is installed; there are: {', '.join(p.name for p in plugins)}"
        )
    if not plugin.detection.available:
        raise BackendError(f"backend {name} is not available: {plugin.detection.reason}")
    return plugin


def _detect(entry: importlib_metadata.EntryPoint) -> Plugin:
    try:
        module = entry.load()
        version = getattr(module, "API_VERSION", None)
        if version != API_VERSION:
            raise BackendError(
                f"built for plugin API version {version}, but this xllm has version {API_VERSION}"
            )
        detection = plugin_manager(module).hook.xllm_detect()
        if not isinstance(detection, Detection):
            raise BackendError("it has no xllm_detect that returns a Detection")
    except (Exception, SystemExit) as error:
        return Plugin(entry.name, Detection(priority=-100, reason=describe(error)))
    return Plugin(entry.name, detection, module)
