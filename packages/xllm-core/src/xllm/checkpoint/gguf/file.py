"""A model in one GGUF file, or split over several."""

from pathlib import Path
from typing import Any

from xllm.checkpoint.gguf.header import read_header
from xllm.checkpoint.gguf.naming import all_parts
from xllm.errors import CheckpointError

_REQUIRED: Any = object()


class GgufFile:
    """A model's metadata, and its tensors under llama.cpp's names."""

    def __init__(self, path: Path) -> None:
        """`path` may be any part of a split model."""
        self.name = path.name
        paths = [path.with_name(name) for name in all_parts(path.name)]
        for part in paths:
            if not part.exists():
                raise CheckpointError(f"{path} is one part of a model, which lacks {part.name}")

        headers = {part: read_header(part) for part in paths}
        self.metadata = headers[paths[0]].metadata
        self.digest = headers[paths[0]].digest
        """Of the metadata."""
        self.entries = {
            entry.name: entry for part, header in headers.items() for entry in header.entries(part)
        }

        expected = self.metadata.get("split.tensors.count", len(self.entries))
        if len(self.entries) != expected:
            raise CheckpointError(
                f"{path} is part of a model with {expected} tensors, but {len(self.entries)} were "
                "found; its parts must lie together and be named like NAME-00001-of-00003.gguf"
            )

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.metadata.get(key, default)
        if value is _REQUIRED:
            raise CheckpointError(f"{self.name} lacks {key} in its metadata")
        return value

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture"))

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        """One of the architecture's own."""
        return self.get(f"{self.architecture}.{key}", default)
