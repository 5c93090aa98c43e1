"""The header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package takes seconds over a large vocabulary, so what it finds is saved on disk.
"""

import hashlib
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
from importlib_metadata import version
from numpy.typing import DTypeLike, NDArray

from xllm.backend.disk_cache import DiskCache
from xllm.checkpoint.tensor_files import Entry, refuse_lfs_pointer
from xllm.errors import CheckpointError, describe

_MAGIC = b"GGUF"

_source = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_disk_cache = DiskCache("gguf", f"{version('gguf')} {_source}")


class Header(msgspec.Struct, frozen=True):
    """All that comes before the tensors' values."""

    metadata: dict[str, Any]
    tensors: list[tuple[str, tuple[int, ...], str, int, int]]
    """The fields of an `Entry`, without the path."""
    length: int
    digest: str
    """Of the file's first `length` bytes."""

    def entries(self, path: Path) -> list[Entry]:
        return [Entry(path, *fields) for fields in self.tensors]


class _Reader(gguf.GGUFReader):
    """A reader that stops at the file's end, where the library would go on reading nothing."""

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if int(offset) + int(count) * kind.itemsize > len(self.data):
            raise EOFError(f"it ends early, after {len(self.data):,} bytes")
        return np.frombuffer(self.data, kind, int(count), int(offset))


def read_header(path: Path) -> Header:
    try:
        _check_magic(path)
        key = f"{path.resolve()} {path.stat().st_size}"
        if saved := _disk_cache.read(key):
            header = msgspec.msgpack.decode(saved, type=Header)
            if header.digest == _digest(path, header.length):
                return header
        header = _parse(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {describe(error)}") from error
    except EOFError as error:
        raise CheckpointError(f"{path} is damaged or incomplete: {error}") from error
    except (ValueError, LookupError, RecursionError) as error:
        raise CheckpointError(
            f"{path} is damaged, or too new for the gguf package: {describe(error)}"
        ) from error

    _disk_cache.write(key, msgspec.msgpack.encode(header))
    return header


def _check_magic(path: Path) -> None:
    with path.open("rb") as file:
        magic = file.read(len(_MAGIC))
    if magic != _MAGIC:
        refuse_lfs_pointer(path)
        raise CheckpointError(
            f"{path} is a file, but not a GGUF file; "
            "for safetensors weights, give the folder with config.json"
        )


def _parse(path: Path) -> Header:
    reader = _Reader(path)
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise CheckpointError(f"{path} is big-endian; convert it with gguf-convert-endian")

    tensors = [
        (
            tensor.name,
            tuple(tensor.shape[::-1].tolist()),
            tensor.tensor_type.name,
            tensor.data_offset,
            tensor.data_offset + tensor.n_bytes,
        )
        for tensor in reader.tensors
    ]
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    length = int(reader.data_offset)
    return Header(metadata, tensors, length, _digest(path, length))


def _digest(path: Path, length: int) -> str:
    with path.open("rb") as file:
        return hashlib.sha256(file.read(length)).hexdigest()
