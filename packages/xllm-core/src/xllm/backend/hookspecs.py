"""The hooks, which are also the manual for writing a backend.

A backend is a module named by an entry point in the group `xllm`. It sets `API_VERSION` and marks
functions with `hookimpl`. Only `xllm_detect` is required.

An engine talks to two plugins: the chosen one, and then the reference backend for whatever the
chosen one leaves out or declines by returning `None`. Hooks run while the engine loads, never per
token. An implementation lists only the arguments that it uses. Weights arrive on the host in
`target.dtype`, in memory that is used again: copy what you keep. A weight is `Quantized` only for a
plugin whose features list its kind.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch import Tensor

    from xllm.backend.attention import Attention, AttentionSpec, RotaryAttend
    from xllm.backend.collectives import Collectives
    from xllm.backend.device import Detection, MemoryInfo, Target
    from xllm.backend.graphs import Graphs
    from xllm.backend.ops import (
        Activation,
        Embedding,
        GatedActivation,
        GroupedMatmul,
        GroupedSpec,
        Linear,
        LinearSpec,
        Norm,
        NormSpec,
        Rope,
        RopeSpec,
        Router,
        RouterSpec,
    )
    from xllm.backend.quantized import Quantized
    from xllm.backend.sampling import Sampler
    from xllm.backend.streams import Stream

hookimpl = pluggy.HookimplMarker("xllm")
hookspec = pluggy.HookspecMarker("xllm")(firstresult=True)


@hookspec
def xllm_detect() -> Detection | None:
    """Say whether this backend can run here and what it can do.

    Called on every installed plugin, each on its own, whenever a backend is chosen. It must be
    cheap: neither it nor its module may import torch or vendor code.
    """


@hookspec
def xllm_activate(index: int) -> object | None:
    """Bring up device `index`, and return an object that implements further hooks.

    Called once per engine on the chosen plugin, before any hook below, and by `xllm devices` on
    each available one. Vendor imports and the engine's state belong here. Raise `BackendError`,
    naming the fix, if the runtime is unusable.
    """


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
def xllm_counters() -> Mapping[str, int] | None:
    """Return counts of the backend's own, such as compilations. Called whenever statistics are read."""


@hookspec
def xllm_graphs(target: Target) -> Graphs | None:
    """Return what captures steps as graphs. Without it, or with the reference's attention, steps are eager."""


@hookspec
def xllm_attention(target: Target, spec: AttentionSpec) -> Attention | None:
    """Return a model's attention: KV allocation, planning and attending go together.

    Not offered a spec whose `features` the plugin's capabilities do not list.
    """


@hookspec
def xllm_embedding(
    target: Target, spec: LinearSpec, weight: Tensor | Quantized
) -> Embedding | None:
    """Return the token table for a `[spec.outputs, spec.inputs]` weight."""


@hookspec
def xllm_linear(
    target: Target, spec: LinearSpec, weight: Tensor | Quantized, bias: Tensor | None
) -> Linear | None:
    """Return a projection, with its `[spec.outputs, spec.inputs]` weight packed as the device likes."""


@hookspec
def xllm_grouped_matmul(
    target: Target, spec: GroupedSpec, weight: Tensor | Quantized
) -> GroupedMatmul | None:
    """Return the projection of a layer's experts, for a `[spec.experts, spec.outputs, spec.inputs]` weight."""


@hookspec
def xllm_router(target: Target, spec: RouterSpec, bias: Tensor) -> Router | None:
    """Return what sends rows to their experts and back. `bias` is float32, with a value for each expert."""


@hookspec
def xllm_head_linear(target: Target, weight: Tensor) -> Linear | None:
    """Return a projection of `[rows, heads, inputs]` with a `[heads, outputs, inputs]` weight: one for each head."""


@hookspec
def xllm_norm(target: Target, spec: NormSpec, weight: Tensor) -> Norm | None:
    """Return an RMSNorm fused with the residual sum. Its weight comes in the activation type."""


@hookspec
def xllm_rope(target: Target, spec: RopeSpec, table: Tensor) -> Rope | None:
    """Return the rotary embedding. `table` is float32 `[positions, head_size]`: cosines, then sines."""


@hookspec
def xllm_rotary_attention(attention: Attention, rope: Rope) -> RotaryAttend | None:
    """Return the two as one op, if you made both and can rotate while you store. The reference runs them in turn."""


@hookspec
def xllm_gated_activation(target: Target, activation: Activation) -> GatedActivation | None:
    """Return exactly this activation, gated, or decline."""


@hookspec
def xllm_sampler(target: Target, vocab_size: int) -> Sampler | None:
    """Return the sampler. It runs outside graphs."""


@hookspec
def xllm_collectives(target: Target, group: Any) -> Collectives | None:
    """Return the exchanges between ranks, over this torch.distributed group on the capabilities' `collective`.

    Called only with `tp_size` above 1. The reference calls the group's all-reduce and all-gather.
    """
