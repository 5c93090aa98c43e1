"""Gated activations, and the grouped matmul of a mixture of experts on Pallas's megablox."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from attrs import evolve
from jax.experimental.pallas.ops.tpu.megablox import gmm
from jax.sharding import PartitionSpec
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend import Activation, GroupedSpec, Quantized, Target
from xllm.backend.accelerator import Codes
from xllm_tpu.bridge import to_jax, to_torch
from xllm_tpu.mesh import GROUPS, MEMBERS, WHOLE, on_each, shard_weights
from xllm_tpu.tiles import choose_tiles

_WEIGHT = PartitionSpec(GROUPS, None, MEMBERS)  # [experts, inputs, outputs]
_CODES = PartitionSpec(GROUPS, MEMBERS)  # [experts, outputs, inputs]
_PRODUCT = PartitionSpec(None, MEMBERS)
# JAX's gelu is the tanh form unless it is told otherwise.
_ACTIVATIONS: dict[Activation, Any] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def _gate(x: Any, activation: Activation) -> Any:
    gate, up = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * up


class Gated:
    """The activation of a row's first half, times its second half, in float32."""

    def __init__(self, activation: Activation) -> None:
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        array = to_jax(x)
        return to_torch(_gate(array, self._activation).astype(array.dtype))


class Experts(nn.Module):
    """The grouped matmul. A group of chips has some experts, and each member some of their outputs.

    Quantized weights are widened within the step.
    """

    def __init__(
        self, target: Target, spec: GroupedSpec, weight: Tensor | Quantized, mesh: Any
    ) -> None:
        super().__init__()
        self._activation = spec.activation
        self._width = spec.outputs // 2 if spec.activation else spec.outputs
        self._mesh = mesh

        self.weight: Tensor | Codes
        arrange = partial(_arranged, mesh=mesh, gated=bool(spec.activation))
        if isinstance(weight, Quantized):
            names = ("codes", "scales", "zeros")
            parts: dict[str, Any] = {name: arrange(getattr(weight, name)) for name in names}
            self.weight = shard_weights(Codes(target, evolve(weight, **parts)), mesh, _CODES)
        else:
            transposed = arrange(weight).transpose(1, 2).contiguous()
            self.weight = nn.Buffer(transposed.to(target.device))
            shard_weights(self, mesh, _WEIGHT)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        if isinstance(self.weight, Codes):
            weight = to_jax(self.weight[:]).swapaxes(1, 2)
        else:
            weight = to_jax(self.weight)
        product = _multiply(self._mesh, self._activation, to_jax(x), weight, to_jax(counts))
        return to_torch(product[:, : self._width])


def _arranged(weight: Tensor, mesh: Any, gated: bool) -> Tensor:
    """`[experts, outputs, ...]`, padded to divide evenly, with each member's gate beside its up."""
    groups = mesh.shape[GROUPS]
    members = mesh.shape[MEMBERS]
    halves = torch.unflatten(weight, 1, (2 if gated else 1, -1))
    experts, _, width, _ = halves.shape
    padded = functional.pad(halves, (0, 0, 0, -width % members, 0, 0, 0, -experts % groups))
    return torch.unflatten(padded, 2, (members, -1)).transpose(1, 2).flatten(1, 3)


@partial(jax.jit, static_argnames=("mesh", "activation"))
def _multiply(mesh: Any, activation: Activation | None, x: Any, weight: Any, counts: Any) -> Any:
    has_groups = mesh.shape[GROUPS] > 1
    counts = jnp.pad(counts, (0, len(weight) - len(counts)))

    def on_one_chip(x: Any, weight: Any, counts: Any) -> Any:
        own_experts, inputs, outputs = weight.shape
        first_expert = jax.lax.axis_index(GROUPS) * own_experts if has_groups else None
        tiles = choose_tiles(len(x), len(counts), inputs, outputs, x.dtype.itemsize)
        rows = jnp.pad(x, [(0, -len(x) % tiles.rows), (0, 0)])
        product = gmm(rows, weight, counts, jnp.float32, tuple(tiles), first_expert)[: len(x)]

        if activation:
            product = _gate(product, activation)
        product = product.astype(x.dtype)
        # The rows of other groups' experts are zeros, so the sum rounds nothing.
        return jax.lax.psum(product, GROUPS) if has_groups else product

    return on_each(on_one_chip, mesh, (WHOLE, _WEIGHT, WHOLE), _PRODUCT)(x, weight, counts)
