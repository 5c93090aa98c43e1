"""The hooks, which are also the manual for writing a plugin.

A plugin is a module named by an entry point in the group `xllm`. It sets `API_VERSION` and marks
functions with `hookimpl`. Only `xllm_detect` is required, which says whether the plugin is a
backend or an extension of one.

An engine asks its extensions, then its backend, and then the reference. **To decline, return
`None`**: the next one is asked. An exception is a fault, and stops start-up. Hooks run while the
engine loads, never per token. An implementation lists only the arguments that it uses.
In place of an op, a hook may return `Candidates`: several kernels, to be checked and timed.

Weights arrive on the host in `target.dtype`, in memory that is used again: copy what you keep. A
plugin is asked only for ops whose features it lists, and the kind of a `Quantized` weight is one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch import Tensor

    from xllm.backend.attention import Attention, AttentionSpec
    from xllm.backend.collectives import Collectives
    from xllm.backend.device import Detection, Extension, MemoryInfo, Target
    from xllm.backend.graphs import Graphs
    from xllm.backend.op import OpSpec
    from xllm.backend.ops.activation import Activation, GatedActivation
    from xllm.backend.ops.grouped_matmul import GroupedMatmul, GroupedSpec
    from xllm.backend.ops.linear import Embedding, Linear, LinearSpec
    from xllm.backend.ops.norm import Norm, NormSpec
    from xllm.backend.ops.rope import Rope, RopeSpec
    from xllm.backend.ops.rotary_attention import RotaryAttend
    from xllm.backend.ops.router import Router, RouterSpec
    from xllm.backend.quantized import Quantized
    from xllm.backend.sampling import Sampler
    from xllm.backend.streams import Stream

hookimpl = pluggy.HookimplMarker("xllm")
hookspec = pluggy.HookspecMarker("xllm")(firstresult=True)


# The plugin's life


@hookspec
def xllm_detect() -> Detection | Extension | None:
    """Say whether this plugin can run here, and what it can do.

    Called on every installed plugin whenever a backend is chosen. It must be cheap: neither it nor
    its module may import torch or vendor code.
    """


@hookspec
def xllm_prepare(options: Any, dtype: str) -> None:
    """Begin in the background what `xllm_activate` will need, such as compiling kernels.

    Called on the chosen backend before the config and the tokenizer load, perhaps in a process that
    will have no engine. It must not touch a device. `dtype` names the likely storage type.
    """


@hookspec
def xllm_activate(index: int, options: Any) -> object | None:
    """Bring up device `index`, and return an object that implements further hooks.

    Called once per engine before any hook below, on the backend and then on its extensions, and by
    `xllm devices`. Vendor imports and the engine's state belong here. `options` is an instance of
    the class that the plugin declares, made from the `plugin_options` setting. Raise
    `BackendError`, naming the fix, if the runtime is unusable.
    """


@hookspec
def xllm_shutdown() -> None:
    """Release what `xllm_activate` acquired.

    Called once, after the engine's last step, on the extensions and then on the backend.
    """


# The device


@hookspec
def xllm_stream(target: Target) -> Stream | None:
    """Return the stream that the engine's work runs on.

    The reference's stream relies on torch's blocking copies.
    """


@hookspec
def xllm_memory_info(target: Target) -> MemoryInfo | None:
    """Return the free and total bytes of the device now.

    Called before the weights load, to size the KV cache. The reference knows the host's memory
    and no other.
    """


@hookspec
def xllm_free_at_peak(target: Target, work: Callable[[], None]) -> int | None:
    """Call `work`, and return the bytes of device memory that were free when it used the most.

    With this hook, the KV cache is sized from a profiling step. That step has a small cache of its
    own, so `Attention.allocate` is called twice.
    """


@hookspec
def xllm_runtime(target: Target) -> Mapping[str, str] | None:
    """Return what decides how kernels behave here: the device's model, the driver's version.

    The start-up check is repeated when any of it changes. The plugin's code, its options and the
    versions of the packages that it requires count already.
    """


@hookspec
def xllm_counters() -> Mapping[str, int] | None:
    """Return counts of the plugin's own, such as compilations. Called when statistics are read."""


@hookspec
def xllm_graphs(target: Target, stream: Stream) -> Graphs | None:
    """Return what captures steps as graphs. Not called if one of the ops is not `capturable`."""


# Any op


@hookspec
def xllm_op(target: Target, stream: Stream, spec: OpSpec[Any], weights: dict[str, Any]) -> Any:
    """Return an op for which the plugin has no hook below, or which that hook has declined.

    The class of `spec` says which op it is, and `weights` are the keywords of its `reference`.
    Decline every class that you do not know: new ops come without a new hook.
    """


@hookspec
def xllm_wrap_op(
    target: Target, spec: OpSpec[Any], method: str, call: Callable[..., Any]
) -> Callable[..., Any] | None:
    """Return a function to run in place of `call`, which is one method of an op, whoever made it.

    Called for each of `spec.methods`. A graph's replay runs no Python, so an extension's wrapper
    makes steps eager unless it has the attribute `capturable = True`.
    """


# The usual ops


@hookspec
def xllm_attention(target: Target, stream: Stream, spec: AttentionSpec) -> Attention | None:
    """Return a cache group's attention: KV allocation, planning and attending go together."""


@hookspec
def xllm_embedding(
    target: Target, spec: LinearSpec, weight: Tensor | Quantized
) -> Embedding | None:
    """Return the token table for a `[spec.outputs, spec.inputs]` weight."""


@hookspec
def xllm_linear(
    target: Target, spec: LinearSpec, weight: Tensor | Quantized, bias: Tensor | None
) -> Linear | None:
    """Return a projection with a `[spec.outputs, spec.inputs]` weight, packed as you like."""


@hookspec
def xllm_grouped_matmul(
    target: Target, spec: GroupedSpec, weight: Tensor | Quantized
) -> GroupedMatmul | None:
    """Return the projection of a layer's experts, for an `[experts, outputs, inputs]` weight."""


@hookspec
def xllm_router(target: Target, spec: RouterSpec, bias: Tensor) -> Router | None:
    """Return what sends rows to their experts and back. `bias` has a float32 for each expert."""


@hookspec
def xllm_head_linear(target: Target, weight: Tensor) -> Linear | None:
    """Return a projection of `[rows, heads, inputs]` with a `[heads, outputs, inputs]` weight."""


@hookspec
def xllm_norm(target: Target, spec: NormSpec, weight: Tensor) -> Norm | None:
    """Return an RMSNorm fused with the residual sum. Its weight comes in the activation type."""


@hookspec
def xllm_rope(target: Target, spec: RopeSpec, table: Tensor) -> Rope | None:
    """Return RoPE. `table` is float32 `[positions, head_size]`: cosines, then sines."""


@hookspec
def xllm_rotary_attention(attention: Attention, rope: Rope) -> RotaryAttend | None:
    """Return the two as one op, if you made both and can rotate while you store."""


@hookspec
def xllm_gated_activation(target: Target, activation: Activation) -> GatedActivation | None:
    """Return exactly this activation, gated, or decline."""


@hookspec
def xllm_sampler(target: Target, stream: Stream, vocab_size: int) -> Sampler | None:
    """Return the sampler. It runs outside graphs."""


@hookspec
def xllm_collectives(target: Target, group: Any) -> Collectives | None:
    """Return the exchanges between ranks, over this process group of torch.distributed.

    Called only with `tp_size` above 1. The reference calls the group's all-reduce and all-gather.
    """
