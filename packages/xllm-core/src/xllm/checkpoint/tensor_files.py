"""The safetensors files of a model or an adapter."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xllm.checkpoint.hub import Location, read_json
from xllm.checkpoint.quantize import Matrix
from xllm.errors import CheckpointError, describe

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
_SAMPLED_BYTES = 256
_HASHING_THREADS = 4
_COMPARED_AT_ONCE = 1 << 22
_LENGTH_BYTES = 8  # of the header's length, with which a file starts
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (16, 32, 64)},
}


class Entry(NamedTuple):
    """Where a tensor is stored."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    start: int
    end: int

    def content(self) -> Tensor:
        """Its bytes. The file is mapped anew, so only what is used is read, and leaves with them.

        safetensors would do the same, but parse the whole header again each time.
        """
        try:
            file = torch.from_file(str(self.path), shared=False, size=self.end, dtype=torch.uint8)
        except RuntimeError as error:
            raise CheckpointError(f"cannot read {self.path}: {describe(error)}") from error
        return file[self.start :]

    def read(self) -> Tensor:
        dtype = _DTYPES.get(self.dtype)
        if dtype is None:
            raise CheckpointError(f"{self.name} in {self.path} is of the unknown type {self.dtype}")
        content = self.content()
        if self.start % dtype.itemsize:  # older writers did not align tensors
            content = content.clone()
        return content.view(dtype).view(self.shape)

    def equals(self, other: "Entry") -> bool:
        """Whether two tensors hold the same values, whatever their dtypes."""
        if self.shape != other.shape:
            return False
        blocks = (torch.split(each.read().flatten(), _COMPARED_AT_ONCE) for each in (self, other))
        return all(one.float().equal(two.float()) for one, two in zip(*blocks, strict=True))


class TensorFiles:
    """The tensors of some files, each under the key that `key` makes of its name."""

    def __init__(self, paths: Iterable[Path], key: Callable[[str], str] = str) -> None:
        self._paths = list(paths)
        self.entries = {key(entry.name): entry for path in self._paths for entry in _entries(path)}

    @property
    def parameters(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries.values())

    def read(self, key: str) -> Tensor | None:
        entry = self.entries.get(key)
        return entry.read() if entry else None

    def matrix(self, key: str) -> Matrix:
        """A tensor that is there. Some formats have a quantized matrix in one."""
        return self.entries[key].read()

    def form(self, key: str) -> str | None:
        """How it is quantized, in a format where the matrices of one layer may differ."""
        return None

    def digest(self, *, sampled: bool = False) -> str:
        """A hash of the tensors, however they are sharded. `sampled` reads only their two ends."""
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            by_file = pool.map(lambda path: _hash_tensors(path, sampled), self._paths)
            hashes = sorted(each for hashes in by_file for each in hashes)
        return hash_of(*hashes)


def hash_of(*values: object) -> str:
    """A short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def has_weights(folder: Path) -> bool:
    """Whether the folder holds a model's weights, even in a form that xllm refuses."""
    return any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin"))


def weight_files(location: Location, declared: str | None = None) -> list[Path]:
    """A model's files, downloaded if need be. config.json may declare the one to start from."""
    folder = location.folder
    sharded = (folder / _INDEX).exists() and not (folder / _SINGLE).exists()
    first = declared or (_INDEX if sharded else _SINGLE)

    if first.endswith(".index.json"):
        names = sorted(set(read_json(folder / first).get("weight_map", {}).values()))
        hint = f", which {first} lists"
    else:
        names = [first]
        hint = "; xllm reads weights in safetensors form only"

    location.fetch(names)
    for name in names:
        if not (folder / name).exists():
            raise CheckpointError(f"{location.name} lacks {name}{hint}")
    return [folder / name for name in names]


def _entries(path: Path) -> list[Entry]:
    with _open(path) as checked:
        names = checked.keys()
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))

    entries = []
    for name in names:
        fields = header[name]
        start, end = (_LENGTH_BYTES + length + offset for offset in fields["data_offsets"])
        entries.append(Entry(path, name, tuple(fields["shape"]), fields["dtype"], start, end))
    return entries


def _hash_tensors(path: Path, sampled: bool) -> list[str]:
    with _open(path) as file:
        names = file.keys()
        return [hash_tensor(name, file.get_tensor(name), sampled) for name in names]


def hash_tensor(name: str, tensor: Tensor, sampled: bool) -> str:
    content = tensor.flatten().view(torch.uint8).numpy()
    pieces = [content[:_SAMPLED_BYTES], content[-_SAMPLED_BYTES:]] if sampled else [content]
    hasher = hashlib.sha256(name.encode())
    for piece in pieces:
        hasher.update(piece.data)
    return hasher.hexdigest()


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {describe(error)}") from error
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise CheckpointError(f"{path} is damaged or incomplete: {describe(error)}") from error
