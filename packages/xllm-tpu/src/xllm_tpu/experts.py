"""Gated activations, and the grouped matmul of a mixture of experts on Pallas's megablox."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox import gmm
from torch import Tensor, nn

from xllm.backend import Activation
from xllm_tpu.bridge import to_jax, to_torch
from xllm_tpu.mesh import on_each, sharding

_TILE = 128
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
    def __init__(self, activation: Activation) -> None:
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        array = to_jax(x)
        return to_torch(_gate(array, self._activation).astype(array.dtype))


class Experts(nn.Module):
    def __init__(self, weight: Tensor, activation: Activation | None, mesh: Any) -> None:
        """`weight` is `[experts, inputs, outputs]`. Each chip has some outputs of every expert."""
        super().__init__()
        self._activation, self._outputs, self._mesh, array = (
            activation,
            weight.shape[2],
            mesh,
            to_jax(weight),
        )
        if mesh.size > 1:
            array = jax.device_put(
                jnp.pad(array, ((0, 0), (0, 0), (0, -self._outputs % mesh.size))), sharding(mesh, 2)
            )
        self.register_buffer("weight", to_torch(array))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        rows = jnp.pad(to_jax(x), ((0, -len(x) % _TILE), (0, 0)))
        kernel = on_each(
            lambda *operands: gmm(*operands, jnp.float32, (_TILE,) * 3),
            self._mesh,
            (None, 2, None),
            1,
        )
        product = kernel(rows, to_jax(self.weight), to_jax(counts))[: len(x), : self._outputs]
        return to_torch(
            (_gate(product, self._activation) if self._activation else product).astype(rows.dtype)
        )
