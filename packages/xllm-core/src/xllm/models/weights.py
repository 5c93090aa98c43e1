"""A checkpoint's tensors, read one at a time from safetensors files."""

import glob
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xllm.errors import CheckpointError, describe
from xllm.models.checkpoint import Checkpoint, read_json
from xllm.models.locate import locate

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


class Weights:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._name, self._dtype = checkpoint.name, dtype
        self.on_read: Callable[[int], None] = lambda size: None
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in _files(checkpoint):
            with _open(path) as file:
                names = file.keys()
                self._tensors |= {name: (path, tuple(file.get_slice(name).get_shape())) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for _, shape in self._tensors.values())

    def read(self, name: str, *shape: int) -> Tensor:
        """The file is mapped anew for each tensor, so that its pages leave memory with that tensor."""
        if name not in self._tensors:
            raise CheckpointError(f"{self._name} lacks the tensor {name}")
        path, stored_shape = self._tensors[name]
        if stored_shape != shape:
            raise CheckpointError(f"{name} in {path} has shape {stored_shape}, but config.json implies {shape}")
        with _open(path) as file:
            tensor: Tensor = file.get_tensor(name)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise CheckpointError(f"{name} in {path} is {tensor.dtype}; xllm reads unquantized weights only")
        self.on_read(tensor.numel())
        return tensor.to(self._dtype)


def _files(checkpoint: Checkpoint) -> list[Path]:
    index, names = checkpoint.folder / _INDEX, [_SINGLE]
    if index.exists() and not (checkpoint.folder / _SINGLE).exists():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    folder = locate(checkpoint.name, [glob.escape(name) for name in names])
    for name in names:
        if not (folder / name).exists():
            hint = "; xllm reads weights in safetensors form only" if name == _SINGLE else f", which {_INDEX} lists"
            raise CheckpointError(f"{checkpoint.name} lacks {name}{hint}")
    return [folder / name for name in names]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {describe(error)}") from error
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
        raise CheckpointError(f"{path} is damaged or incomplete: {describe(error)}") from error
