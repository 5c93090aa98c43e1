"""A checkpoint's tensors, read one at a time from safetensors files."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xllm.errors import CheckpointError, describe
from xllm.models.locate import Location, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


class Weights(ABC):
    stored = 0
    """How many parameters there are, if that is known before they are read."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._staging = dtype, dict[int, Tensor]()
        self.loaded = 0
        self.on_read: Callable[[int], None] = lambda loaded: None

    def read(self, rows: dict[str, int], *width: int, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors one below the other. The result is valid until the next read of that many dimensions."""
        parts = [self._tensor(name, count, *width) for name, count in rows.items()]
        self.loaded += sum(part.numel() for part in parts)
        self.on_read(self.loaded)
        if dtype:
            return torch.cat(parts).to(dtype)
        if len(parts) == 1 and parts[0].dtype == self._dtype:
            return parts[0]
        # One buffer serves again and again: fresh ones would leave holes in the heap, which stay resident.
        count = sum(part.numel() for part in parts)
        if len(self._staging.get(len(width), ())) < count:
            self._staging[len(width)] = torch.empty(count, dtype=self._dtype)
        staging = self._staging[len(width)][:count].view(-1, *width)
        for target, part in zip(staging.split_with_sizes(list(rows.values())), parts, strict=True):
            target.copy_(part)
        return staging

    def __contains__(self, name: str) -> bool:
        return False

    @abstractmethod
    def _tensor(self, name: str, *shape: int) -> Tensor: ...


class DummyWeights(Weights):
    """Random, the same on every run and in every dtype, and scaled so that each layer matters."""

    _POOL = 1_000_003  # a prime, so that no two rows of a matrix are alike

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._pool = torch.randn(self._POOL, generator=torch.Generator().manual_seed(0))

    def _tensor(self, name: str, *shape: int) -> Tensor:
        count, start = math.prod(shape), zlib.crc32(name.encode()) % self._POOL
        values = self._pool.roll(start)[:count]
        values = values * shape[-1] ** -0.5 if len(shape) > 1 else values * 0.1 + ("norm" in name)
        return values.bfloat16().repeat(-(-count // self._POOL))[:count].view(shape)


class StoredWeights(Weights):
    def __init__(self, location: Location, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._name = location.name
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in _files(location):
            with _open(path) as file:
                names = file.keys()
                self._tensors |= {name: (path, tuple(file.get_slice(name).get_shape())) for name in names}
        self.stored = sum(math.prod(shape) for _, shape in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def _tensor(self, name: str, *shape: int) -> Tensor:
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
        return tensor


def _files(location: Location) -> list[Path]:
    folder, names = location.folder, [_SINGLE]
    if (folder / _INDEX).exists() and not (folder / _SINGLE).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    location.fetch(names)
    for name in names:
        if not (folder / name).exists():
            hint = "; xllm reads weights in safetensors form only" if name == _SINGLE else f", which {_INDEX} lists"
            raise CheckpointError(f"{location.name} lacks {name}{hint}")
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
