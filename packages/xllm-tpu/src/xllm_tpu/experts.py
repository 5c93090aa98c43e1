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
_WEIGHT_OUTPUT_AXIS = 2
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
    """The grouped matmul of `[experts, inputs, outputs]` weights, sharded by their outputs."""

    def __init__(self, weight: Tensor, activation: Activation | None, mesh: Any) -> None:
        super().__init__()
        self._activation = activation
        self._outputs = weight.shape[_WEIGHT_OUTPUT_AXIS]
        self._mesh = mesh

        array = to_jax(weight)
        if mesh.size > 1:
            array = _pad_to_multiple(array, _WEIGHT_OUTPUT_AXIS, mesh.size)
            array = jax.device_put(array, sharding(mesh, _WEIGHT_OUTPUT_AXIS))
        self.register_buffer("weight", to_torch(array))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        rows = _pad_to_multiple(to_jax(x), axis=0, multiple=_TILE)
        input_axes = (None, _WEIGHT_OUTPUT_AXIS, None)
        kernel = on_each(_grouped_matmul, self._mesh, input_axes, output_axis=1)
        product = kernel(rows, to_jax(self.weight), to_jax(counts))

        product = product[: len(x), : self._outputs]
        if self._activation:
            product = _gate(product, self._activation)
        return to_torch(product.astype(rows.dtype))


def _grouped_matmul(rows: Any, weight: Any, counts: Any) -> Any:
    return gmm(rows, weight, counts, preferred_element_type=jnp.float32, tiling=(_TILE,) * 3)


def _pad_to_multiple(array: Any, axis: int, multiple: int) -> Any:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding)
