"""A GGUF file's tensors under Transformers' names, with llama.cpp's changes to them undone."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from xllm.checkpoint.gguf.blocks import decode, is_kept
from xllm.checkpoint.gguf.file import GgufFile
from xllm.checkpoint.names import EMBEDDING, HEAD
from xllm.checkpoint.quantize import Matrix, arranged, warn_of_widening, widened
from xllm.checkpoint.tensor_files import Entry, TensorFiles, hash_of, hash_tensor
from xllm.errors import CheckpointError, describe

_OF_THE_MODEL = {
    "token_embd.weight": EMBEDDING,
    "output.weight": HEAD,
    "output_norm.weight": "norm.weight",
}
_SETTINGS = {"rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"}
_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.(weight|bias)")
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_GEMMA_MODULES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN_MODULES = {
    "gemma2": _GEMMA_MODULES,
    "gemma3": _GEMMA_MODULES,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
_ROTATES_NEIGHBOURS = ("llama", "mistral3")
_NORMS_INCLUDE_ONE = ("gemma2", "gemma3")


def read_entry(entry: Entry) -> Matrix:
    try:
        return decode(entry.content(), entry.dtype, entry.shape)
    except (NotImplementedError, RuntimeError) as error:
        raise CheckpointError(
            f"cannot read {entry.name} in {entry.path}, of the type {entry.dtype}: "
            f"{describe(error)}"
        ) from error


class GgufTensors(TensorFiles):
    """The tensors of a GGUF model. Each expert's matrix is one of its own."""

    def __init__(self, file: GgufFile, settings: dict[str, Any]) -> None:
        super().__init__([])
        self._file = file
        self._head_size: int = settings["head_dim"]
        self._modules = _MODULES | _OWN_MODULES.get(file.architecture, {})
        for entry in file.entries.values():
            self.entries.update(self._keyed(entry))

    def matrix(self, key: str) -> Matrix:
        entry = self.entries[key]
        if not is_kept(entry.dtype):
            warn_of_widening(f"xllm has no kernels for {entry.dtype}")

        matrix = read_entry(entry)
        architecture = self._file.architecture
        if architecture in _ROTATES_NEIGHBOURS and re.search(r"\.[qk]_proj\.", key):
            return arranged(matrix, self._in_halves)
        if architecture in _NORMS_INCLUDE_ONE and key.endswith("norm.weight"):
            return widened(matrix).float() - 1
        return matrix

    def form(self, key: str) -> str | None:
        entry = self.entries.get(key)
        return entry.dtype if entry else None

    def digest(self, *, sampled: bool = False) -> str:
        entries = sorted(self.entries.items())
        return hash_of(*(hash_tensor(key, entry.content(), sampled) for key, entry in entries))

    def _keyed(self, entry: Entry) -> Iterator[tuple[str, Entry]]:
        if entry.name in _SETTINGS:
            return
        if entry.name in _OF_THE_MODEL:
            yield _OF_THE_MODEL[entry.name], entry
            return

        match = _IN_A_LAYER.fullmatch(entry.name)
        if not match or match[2] not in self._modules:
            raise CheckpointError(
                f"{self._file.name} has the tensor {entry.name}, "
                f"which xllm does not know in a {self._file.architecture} model"
            )
        key = f"layers.{match[1]}.{self._modules[match[2]]}.{match[3]}"
        if "{}" not in key:
            yield key, entry
            return

        experts, *shape = entry.shape
        size = (entry.end - entry.start) // experts
        for expert, start in enumerate(range(entry.start, entry.end, size)):
            own = entry._replace(shape=tuple(shape), start=start, end=start + size)
            yield key.format(expert), own

    def _in_halves(self, rows: Tensor) -> Tensor:
        """Each head's even rows and then its odd ones, as RoPE pairs them in Transformers."""
        if len(rows) % self._head_size:
            return rows  # of the wrong shape, which the reader refuses
        pairs = rows.unflatten(0, (-1, self._head_size // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)
