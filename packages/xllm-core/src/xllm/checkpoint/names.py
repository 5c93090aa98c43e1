"""One key for all the names under which Transformers and PEFT store the same tensor."""

import re
from typing import NamedTuple

from torch import Tensor

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

_ENCODERS = "bert|distilbert|mpnet|nomic_bert|roberta"
_WRAPPERS = re.compile(rf"^(?:(?:model|language_model|text_model|backbone|{_ENCODERS})\.)+")
_RENAMED = {
    "vision_tower.vision_model.": "vision_tower.",
    ".block_sparse_moe.": ".mlp.",
    ".mlp.router.layer.": ".mlp.router.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".shared_mlp.input_linear.": ".shared_mlp.gate_up_proj.",
    ".shared_mlp.output_linear.": ".shared_mlp.down_proj.",
    ".self_attn.out_proj.": ".self_attn.o_proj.",
    ".self_attn.q_layernorm.": ".self_attn.q_norm.",
    ".self_attn.k_layernorm.": ".self_attn.k_norm.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
_EXPERT_MATRIX = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")


def tensor_key(name: str) -> str:
    """The name without the modules that wrap a model, and in Transformers 5's spelling."""
    key = _WRAPPERS.sub("", name)
    if key.startswith("embeddings."):  # Nemotron-H's
        key = key.replace("embeddings", "embed_tokens", 1)
    for old, new in _RENAMED.items():
        key = key.replace(old, new)
    return key


class StackedExpert(NamedTuple):
    """Where one expert's matrix or bias lies in a tensor that stacks those of all experts."""

    stack: str
    """The key of that tensor."""
    expert: int
    projection: str
    """`gate`, `up` or `down`. The first two share a stack, with the gate's rows first."""

    @classmethod
    def of(cls, key: str) -> "StackedExpert | None":
        """`None` if the key is not that of an expert's matrix or bias."""
        match = _EXPERT_MATRIX.fullmatch(key)
        if not match:
            return None
        experts, expert, projection, kind = match.groups()
        stack = "down_proj" if projection == "down" else "gate_up_proj"
        suffix = "_bias" if kind == "bias" else ""
        return cls(f"{experts}.{stack}{suffix}", int(expert), projection)

    def pick(self, stack: Tensor) -> Tensor:
        return self.own_rows(stack[self.expert])

    def own_rows(self, matrix: Tensor, *, interleaved: bool = False) -> Tensor:
        """This projection's part of an expert's entry in the stack."""
        if self.projection == "down":
            return matrix
        gate, up = (matrix[0::2], matrix[1::2]) if interleaved else matrix.chunk(2)
        return gate if self.projection == "gate" else up
