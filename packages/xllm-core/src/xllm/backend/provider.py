"""A plugin that has been activated for one engine."""

from typing import Any

import attrs

from xllm.backend.device import Extension
from xllm.backend.discovery import Plugin, plugin_manager
from xllm.backend.op import OpSpec
from xllm.errors import BackendError, describe


class Provider:
    """A backend or an extension, with the object that its `xllm_activate` returned."""

    def __init__(self, plugin: Plugin, index: int, *, invariant_mode: bool = False) -> None:
        self.plugin = plugin
        self.name = plugin.name
        self.is_extension = isinstance(plugin.declared, Extension)
        self.features = plugin.declared.features
        self.batch_invariant = plugin.declared.batch_invariant or invariant_mode
        options = plugin.parsed_options()
        try:
            self._manager = plugin_manager(plugin.module)
            activated = self.ask("activate", index=index, options=options)
            if activated is not None:
                self._manager.register(activated)
            self._manager.check_pending()
        except (Exception, SystemExit) as error:
            kind = "extension" if self.is_extension else "backend"
            raise BackendError(f"{kind} {self.name} did not start: {describe(error)}") from error

    @property
    def hooks(self) -> set[str]:
        """Those that it implements, without the `xllm_`."""
        return {
            hook.name.removeprefix("xllm_")
            for plugin in self._manager.get_plugins()
            for hook in self._manager.get_hookcallers(plugin) or ()
        }

    @property
    def implementations(self) -> set[object]:
        """Its module, and the object that it activated."""
        return set(self._manager.get_plugins())

    def ask(self, hook: str, /, **arguments: Any) -> Any:
        """Call `xllm_HOOK`. `None` is a decline, also where there is no such hook."""
        caller = getattr(self._manager.hook, f"xllm_{hook}", None)
        return caller(**arguments) if caller else None

    def make(self, spec: OpSpec[Any], weights: dict[str, Any], **context: Any) -> Any:
        """An op from its own hook or else the generic one, or `None`."""
        fields = attrs.asdict(spec, recurse=False)  # type: ignore[arg-type]
        op = self.ask(spec.name, **fields, **weights, spec=spec, **context)
        return self.ask("op", spec=spec, weights=weights, **context) if op is None else op
