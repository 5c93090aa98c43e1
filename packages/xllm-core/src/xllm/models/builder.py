"""Named weights in, backend ops out."""

import torch
from attrs import evolve, frozen
from torch import Tensor

from xllm.backend import Activation, Embedding, Linear, Norm
from xllm.backend.active import Backend
from xllm.errors import CheckpointError
from xllm.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@frozen
class Builder:
    backend: Backend
    weights: Weights
    prefix: str = ""

    def within(self, name: str) -> "Builder":
        return evolve(self, prefix=f"{self.prefix}{name}.")

    def within_first(self, member: str, *prefixes: str) -> "Builder":
        """The first of these places that has a tensor `member`, for what checkpoints keep in different places."""
        found = (prefix for prefix in prefixes if self.prefix + prefix + member in self.weights)
        return evolve(self, prefix=self.prefix + next(found, prefixes[0]))

    def read(self, rows: dict[str, int], *width: int, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors one below the other, valid until the next read."""
        return self.weights.read({self.prefix + name: count for name, count in rows.items()}, *width, dtype=dtype)

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        return self.backend.embedding(self.read({f"{name}.weight": vocab_size}, width))

    def linear(
        self, inputs: int, outputs: dict[str, int], *, bias: bool = False, order: Tensor | None = None
    ) -> Linear:
        """One op for all the named projections of one input: their outputs side by side, or in this order."""

        def joined(part: str, *width: int) -> Tensor:
            tensor = self.read({f"{name}.{part}": rows for name, rows in outputs.items()}, *width)
            return tensor if order is None else tensor[order]

        return self.backend.linear(joined("weight", inputs), joined("bias") if bias else None)

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        weight = self.read({f"{name}.weight": width}, dtype=torch.float32) + offset
        return self.backend.norm(weight.to(self.backend.target.activation_dtype), eps)
