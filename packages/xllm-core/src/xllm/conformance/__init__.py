"""The conformance kit: every hook of a plugin, checked against the reference.

`xllm backend check NAME` runs it. So can a test suite:

    @pytest.mark.parametrize("name", conformance.CHECKS)
    def test_conforms(name):
        result = conformance.check("acme", name)
        assert result.status != "failed", result.detail
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Literal

from attrs import frozen

from xllm.backend import Extension
from xllm.backend.discovery import Plugin, PluginOptions, discover, select
from xllm.conformance import attention, collectives, device, model, ops, sampler
from xllm.conformance.context import CheckContext, Mismatch
from xllm.conformance.timing import Timing
from xllm.errors import describe

CHECKS: dict[str, Callable[[CheckContext], None]] = {
    "stream": device.check_stream,
    "memory_info": device.check_memory,
    **{spec.name: partial(ops.check_op, spec) for spec in ops.specs_with_cases()},
    "quantized": ops.check_quantized,
    "attention": attention.check_attention,
    "sampler": sampler.check_sampler,
    "collectives": collectives.check_collectives,
    "model": model.check_model,
    "graphs": model.check_graphs,
}


@frozen
class Result:
    """The outcome of one check."""

    name: str
    status: Literal["passed", "fallen back", "failed"]
    error: float | None = None
    """The largest difference from the reference, relative to the size of its values."""
    speedup: float | None = None
    """The reference's median time on the same device, over the plugin's."""
    detail: str = ""
    time: Timing | None = None
    reference_time: Timing | None = None


def check(
    device: str,
    name: str,
    *,
    dtype: str = "auto",
    timed: bool = False,
    plugin_options: PluginOptions | None = None,
) -> Result:
    """Run one of `CHECKS` on `NAME[:INDEX]`: a backend, or an extension over its backend."""
    plugin, index = _select(device, plugin_options)
    with closing(CheckContext(plugin, index, dtype, timed)) as context:
        try:
            while context.kernel < context.most_kernels:
                CHECKS[name](context)
                context.kernel += 1
        except Mismatch as mismatch:
            return Result(name, "failed", context.error, detail=f"{_where(context)}: {mismatch}")
        except Exception as error:
            return Result(name, "failed", detail=f"{_where(context)}: {describe(error)}")

    if not context.accepted:
        return Result(name, "fallen back")
    detail = f"declined: {'; '.join(dict.fromkeys(context.declined))}" if context.declined else ""
    if context.times is None:
        return Result(name, "passed", context.error, detail=detail)
    own, reference = context.times
    speedup = reference.median / own.median
    return Result(name, "passed", context.error, speedup, detail, own, reference)


def _where(context: CheckContext) -> str:
    return f"{context.case}, on {context.kernel_name}" if context.kernel_name else context.case


def _select(device: str, options: PluginOptions | None) -> tuple[Plugin, int]:
    plugins = discover()
    name, colon, index = device.partition(":")
    for plugin in plugins:
        if plugin.name == name and isinstance(plugin.declared, Extension):
            backend = plugin.declared.extends or "auto"
            return select(plugins, backend + colon + index, name, options)
    return select(plugins, device, options=options)
