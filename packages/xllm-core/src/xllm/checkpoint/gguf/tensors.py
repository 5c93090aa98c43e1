"""A GGUF file's tensors as Transformers names and lays them out."""

import re
from collections.abc import Iterator

from xllm.checkpoint.gguf.blocks import is_kept, read_entry
from xllm.checkpoint.gguf.families import Family
from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.gguf.settings import Settings
from xllm.checkpoint.quantize import Matrix, warn_of_widening
from xllm.checkpoint.tensor_files import Entry, TensorFiles, hash_of, hash_tensor
from xllm.errors import CheckpointError, describe

_LAYER = re.compile(r"blk\.(\d+)\.")


class GgufTensors(TensorFiles):
    """The tensors of a GGUF model. Each expert's matrix is one of its own."""

    def __init__(self, file: GgufFile, family: Family, settings: Settings) -> None:
        super().__init__([])
        self._file = file
        self._family = family
        self._settings = settings
        for entry in file.entries.values():
            self.entries.update(self._keyed(entry))

    def matrix(self, key: str) -> Matrix:
        entry = self.entries[key]
        if not is_kept(entry.dtype):
            warn_of_widening(f"xllm has no kernels for {entry.dtype}")
        try:
            return self._family.restore(self._settings, key, read_entry(entry))
        except (NotImplementedError, RuntimeError, IndexError) as error:
            raise CheckpointError(
                f"cannot read {entry.name} in {entry.path}, {entry.shape} of {entry.dtype}: "
                f"{describe(error)}"
            ) from error

    def form(self, key: str) -> str | None:
        entry = self.entries.get(key)
        return entry.dtype if entry else None

    def digest(self, *, sampled: bool = False) -> str:
        entries = sorted(self.entries.items())
        return hash_of(*(hash_tensor(key, entry.content(), sampled) for key, entry in entries))

    def _keyed(self, entry: Entry) -> Iterator[tuple[str, Entry]]:
        """The tensors in an entry. It has none if it is a setting, or part of a draft head."""
        layer = _LAYER.match(entry.name)
        is_past_the_layers = layer and int(layer[1]) >= self._settings["num_hidden_layers"]
        if entry.name.startswith("rope_") or is_past_the_layers:
            return

        prefix = f"layers.{layer[1]}." if layer else ""
        keys = [prefix + key for key in self._keys(entry)]
        if "{}" not in keys[0]:
            yield from self._unfused(entry, keys)
            return
        for expert in range(entry.shape[0]):
            own = _rows(entry, expert, expert + 1)._replace(shape=entry.shape[1:])
            yield from self._unfused(own, [key.format(expert) for key in keys])

    def _keys(self, entry: Entry) -> list[str]:
        names = self._family.names
        name = _LAYER.sub("", entry.name)
        if name in names:
            return [names[name]]

        module, _, suffix = name.rpartition(".")
        if module not in names or suffix not in ("weight", "bias"):
            raise CheckpointError(
                f"{self._file.name} has the tensor {entry.name}, "
                f"which xllm does not know in a {self._file.architecture} model"
            )
        return [f"{own}.{suffix}" for own in names[module].split("|")]

    def _unfused(self, entry: Entry, keys: list[str]) -> Iterator[tuple[str, Entry]]:
        """Two fused matrices are equal in size, unless the second is DeltaNet's gate."""
        if len(keys) == 1:
            yield keys[0], entry
            return

        settings = self._settings
        rows = entry.shape[0]
        cut = rows // 2
        if "in_proj_z" in keys[1]:
            cut = rows - settings["linear_num_value_heads"] * settings["linear_value_head_dim"]
        yield keys[0], _rows(entry, 0, cut)
        yield keys[1], _rows(entry, cut, rows)


def _rows(entry: Entry, start: int, stop: int) -> Entry:
    """A part of it, by the first axis."""
    size = (entry.end - entry.start) // entry.shape[0]
    return entry._replace(
        shape=(stop - start, *entry.shape[1:]),
        start=entry.start + start * size,
        end=entry.start + stop * size,
    )
