"""Tensor parallelism on a mesh of chips: weights are sharded, and XLA derives the collectives."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

Module = TypeVar("Module", bound=nn.Module)
_AXIS = "chips"


def mesh_of(devices: list[Any]) -> Any:
    return Mesh(devices, (_AXIS,))


def _partition(axis: int | None) -> Any:
    if axis is None:
        return PartitionSpec()
    whole_axes = [None] * axis
    return PartitionSpec(*whole_axes, _AXIS)


def sharding(mesh: Any, axis: int | None) -> Any:
    """Each chip has a part of this axis, or with `None` a copy of everything."""
    return NamedSharding(mesh, _partition(axis))


def shard_weights(module: Module, mesh: Any) -> Module:
    """Shard the module's matrices in place, and replicate its other buffers."""
    if mesh.size == 1:
        return module
    for buffer in module.buffers():
        wrapper: Any = buffer
        wrapper.apply_jax_(jax.device_put, sharding(mesh, _axis_to_shard(buffer.shape, mesh.size)))
    return module


def _axis_to_shard(shape: tuple[int, ...], chips: int) -> int | None:
    """The longer of a matrix's axes that divide evenly.

    So a layer's first projection is column-parallel and its last row-parallel, and one all-reduce
    ends the layer.
    """
    if len(shape) != 2:
        return None
    even_axes = [axis for axis in (1, 0) if shape[axis] % chips == 0]
    return max(even_axes, key=lambda axis: shape[axis], default=None)


def on_each(
    kernel: Callable[..., Any], mesh: Any, input_axes: tuple[int | None, ...], output_axis: int
) -> Any:
    """A Pallas kernel, which XLA cannot shard, run by each chip on its part of these axes."""
    if mesh.size == 1:
        return kernel
    return jax.shard_map(
        kernel,
        mesh=mesh,
        in_specs=tuple(map(_partition, input_axes)),
        out_specs=_partition(output_axis),
        check_vma=False,
    )
