"""Tensor and expert parallelism on a mesh of chips. XLA derives most collectives.

The mesh is `[GROUPS, MEMBERS]`. Only experts tell the two axes apart.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn

Module = TypeVar("Module", bound=nn.Module)
GROUPS = "groups"
MEMBERS = "members"
WHOLE = PartitionSpec()
"""Each chip has a copy of everything."""


def mesh_of(devices: list[Any], expert_groups: int = 1) -> Any:
    return Mesh(np.reshape(devices, (expert_groups, -1)), (GROUPS, MEMBERS))


def along(axis: int) -> Any:
    """Each chip has a part of this axis."""
    whole_axes = [None] * axis
    return PartitionSpec(*whole_axes, (GROUPS, MEMBERS))


def shard_weights(module: Module, mesh: Any, partition: Any = None) -> Module:
    """Shard the module's matrices in place, and replicate its vectors."""
    if mesh.size == 1:
        return module
    for buffer in module.buffers():
        wrapper: Any = buffer
        own = WHOLE if buffer.ndim == 1 else partition or _longer_axis(buffer.shape, mesh.size)
        wrapper.apply_jax_(jax.device_put, NamedSharding(mesh, own))
    return module


def _longer_axis(shape: tuple[int, ...], chips: int) -> Any:
    """A partition along the longer of a matrix's axes that divide evenly.

    So a layer's first projection is column-parallel and its last row-parallel, and one all-reduce
    ends the layer.
    """
    even_axes = [axis for axis in (1, 0) if shape[axis] % chips == 0]
    return along(max(even_axes, key=lambda axis: shape[axis])) if even_axes else WHOLE


def on_each(kernel: Callable[..., Any], mesh: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    """A Pallas kernel, which XLA cannot shard, run by each chip on its part of the inputs."""
    if mesh.size == 1:
        return kernel
    return jax.shard_map(kernel, mesh=mesh, in_specs=inputs, out_specs=output, check_vma=False)
