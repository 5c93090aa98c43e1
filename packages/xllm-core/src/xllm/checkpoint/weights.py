"""A checkpoint's tensors, read one at a time from safetensors files."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xllm.checkpoint.hub import Location, read_json
from xllm.checkpoint.quantize import Matrix, by_rows, columns, joined, widened
from xllm.checkpoint.quantized_formats import Scheme
from xllm.errors import CheckpointError, describe

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


class Part(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    kept: tuple[slice, ...] = ()
    """A slice for each axis, if not all of it is wanted."""


class Weights(ABC):
    stored = 0
    """How many parameters there are, if that is known before they are read. Quantized ones count for less."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._staging = dtype, dict[int, Tensor]()
        self.itemsize = dtype.itemsize
        self.loaded = self.bytes_saved = 0
        self.on_read: Callable[[int], None] = lambda loaded: None

    def read(self, parts: list[Part], dtype: torch.dtype | None = None) -> Matrix:
        """Their rows one below the other. The result is valid until the next read of that many dimensions."""
        matrices = [_cut(self._tensor(name, *shape), kept) for name, shape, kept in parts]
        self.loaded += (count := sum(math.prod(matrix.shape) for matrix in matrices))
        self.on_read(self.loaded)
        if whole := joined(matrices):
            return whole
        tensors, rank = list(map(widened, matrices)), len(parts[0].shape)
        axis = max(rank - 2, 0)
        if dtype:
            return torch.cat(tensors, axis).to(dtype)
        if len(tensors) == 1 and tensors[0].dtype == self._dtype and tensors[0].is_contiguous():
            return tensors[0]
        # One buffer serves again and again: fresh ones would leave holes in the heap, which stay resident.
        if len(self._staging.get(rank, ())) < count:
            self._staging[rank] = torch.empty(count, dtype=self._dtype)
        staging = self._staging[rank][:count].view(
            *tensors[0].shape[:axis], -1, *tensors[0].shape[axis + 1 :]
        )
        for target, tensor in zip(
            staging.split_with_sizes([x.shape[axis] for x in tensors], axis), tensors, strict=True
        ):
            if (
                tensor.dtype == self._dtype
            ):  # not by torch, whose threads would go on spinning while a backend packs
                target.view(torch.uint8).numpy()[:] = tensor.view(torch.uint8).numpy()
            else:
                target.copy_(tensor)
        return staging

    def __contains__(self, name: str) -> bool:
        return False

    @abstractmethod
    def _tensor(self, name: str, *shape: int) -> Matrix: ...


def _cut(matrix: Matrix, kept: tuple[slice, ...]) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[kept]
    return columns(by_rows(matrix, lambda x: x[kept[:-1]]), kept[-1]) if kept else matrix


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
    def __init__(
        self, location: Location, dtype: torch.dtype, scheme: Scheme | None = None
    ) -> None:
        super().__init__(dtype)
        self._name, self._scheme = location.name, scheme
        self._tensors: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in _files(location):
            with _open(path) as file:
                names = file.keys()
                self._tensors |= {
                    name: (path, tuple(file.get_slice(name).get_shape())) for name in names
                }
        self.stored = sum(math.prod(shape) for _, shape in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def digest(self) -> str:
        """Of the start of every tensor, which tells apart checkpoints of one shape without reading them."""
        starts = dict[str, list[int]]()
        for path in {path for path, _ in self._tensors.values()}:
            with _open(path) as file:
                names = file.keys()
                starts |= {
                    name: file.get_tensor(name).flatten()[:64].view(torch.uint8).tolist()
                    for name in names
                }
        return f"{zlib.crc32(repr(sorted(starts.items())).encode()):08x}"

    def _tensor(self, name: str, *shape: int) -> Matrix:
        if self._scheme and len(shape) == 2 and (module := name.removesuffix(".weight")) != name:
            try:
                if matrix := self._scheme.read(
                    lambda last: self._fetch(f"{module}.{last}"), *shape
                ):
                    return matrix
            except (ValueError, RuntimeError) as error:
                raise CheckpointError(
                    f"cannot read {module} of {self._name}: {describe(error)}"
                ) from error
        if (tensor := self._fetch(name)) is None:
            raise CheckpointError(f"{self._name} lacks the tensor {name}")
        path, stored_shape = self._tensors[name]
        if stored_shape != shape:
            raise CheckpointError(
                f"{name} in {path} has shape {stored_shape}, but config.json implies {shape}"
            )
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise CheckpointError(
                f"{name} in {path} is {tensor.dtype}, which no quantization_config accounts for"
            )
        return tensor

    def _fetch(self, name: str) -> Tensor | None:
        """The file is mapped anew for each tensor: only what is used is read, and leaves memory with the tensor."""
        if name not in self._tensors:
            return None
        with _open(self._tensors[name][0]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def _files(location: Location) -> list[Path]:
    folder, names = location.folder, [_SINGLE]
    if (folder / _INDEX).exists() and not (folder / _SINGLE).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    location.fetch(names)
    for name in names:
        if not (folder / name).exists():
            hint = (
                "; xllm reads weights in safetensors form only"
                if name == _SINGLE
                else f", which {_INDEX} lists"
            )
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
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`"
                ) from None
        raise CheckpointError(f"{path} is damaged or incomplete: {describe(error)}") from error
