"""Several chips as one device. Weights are spread over them, and XLA derives the exchanges from that."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

Module = TypeVar("Module", bound=nn.Module)
_AXIS = "chips"


def mesh_of(devices: list[Any]) -> Any:
    return Mesh(devices, (_AXIS,))


def _cut_on(axis: int | None) -> Any:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS)


def sharding(mesh: Any, axis: int | None) -> Any:
    """Each chip has a part of this axis, or with `None` a copy of everything."""
    return NamedSharding(mesh, _cut_on(axis))


def spread(module: Module, mesh: Any) -> Module:
    """Cut each matrix on the longer of its axes that divide evenly.

    So a layer's first projection is cut by outputs and its last by inputs, and one sum ends the layer.
    """
    for buffer in module.buffers() if mesh.size > 1 else ():
        even = [axis for axis in (1, 0) if buffer.ndim == 2 and buffer.shape[axis] % mesh.size == 0]
        array: Any = buffer
        array.apply_jax_(
            jax.device_put, sharding(mesh, max(even, key=buffer.shape.__getitem__, default=None))
        )
    return module


def on_each(
    kernel: Callable[..., Any], mesh: Any, inputs: tuple[int | None, ...], output: int
) -> Any:
    """XLA cannot cut a Pallas kernel, so each chip runs it on its own part of these axes."""
    if mesh.size == 1:
        return kernel
    return jax.shard_map(
        kernel,
        mesh=mesh,
        in_specs=tuple(map(_cut_on, inputs)),
        out_specs=_cut_on(output),
        check_vma=False,
    )
