"""A GGUF model in the terms of a Transformers checkpoint."""

from pathlib import Path

from xllm.checkpoint.gguf.blocks import FLOAT_TYPES
from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.gguf.settings import generation_settings, main_type, model_settings
from xllm.checkpoint.gguf.tensors import GgufTensors


class GgufCheckpoint:
    """Its settings and tensors. Making one refuses what cannot run, and reads no matrix."""

    def __init__(self, path: Path) -> None:
        file = GgufFile(path)
        self.settings = model_settings(file)
        self.generation = generation_settings(file)
        self.tensors = GgufTensors(file, self.settings)
        self.digest = file.digest
        """Of its metadata."""

        size = sum(entry.end - entry.start for entry in self.tensors.entries.values())
        is_quantized = main_type(file) not in FLOAT_TYPES
        self.quantized_bits = 8 * size // self.tensors.parameters if is_quantized else None
