"""A GGUF model in the terms of a Transformers checkpoint."""

from pathlib import Path

from gguf import PoolingType

from xllm.checkpoint.gguf.blocks import FLOAT_TYPES
from xllm.checkpoint.gguf.families import family_of
from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.gguf.settings import generation_settings, main_type
from xllm.checkpoint.gguf.tensors import GgufTensors
from xllm.checkpoint.pooling import Pooling
from xllm.errors import CheckpointError, describe

_POOLINGS = {
    PoolingType.NONE: None,
    PoolingType.MEAN: Pooling(("mean",)),
    PoolingType.LAST: Pooling(("lasttoken",)),
}


class GgufCheckpoint:
    """Its settings and tensors. Making one refuses what cannot run, and reads no matrix."""

    def __init__(self, path: Path) -> None:
        file = GgufFile(path)
        family = family_of(file)
        try:
            self.settings = family.settings(file)
            self.generation = generation_settings(file)
            self.tensors = GgufTensors(file, family, self.settings)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise CheckpointError(
                f"the metadata of {file.name} is invalid: {describe(error)}"
            ) from error

        self.pooling = _pooling(file)
        self.digest = file.digest
        """Of its metadata."""

        size = sum(entry.end - entry.start for entry in self.tensors.entries.values())
        is_quantized = main_type(file) not in FLOAT_TYPES
        self.quantized_bits = 8 * size // self.tensors.parameters if is_quantized else None


def _pooling(file: GgufFile) -> Pooling | None:
    """That of an embedding model."""
    kind = file.setting("pooling_type", PoolingType.NONE)
    if kind not in _POOLINGS:
        raise CheckpointError(
            f"{file.name} has the pooling_type {kind}; from GGUF xllm runs mean (1) and last (3)"
        )
    return _POOLINGS[kind]
