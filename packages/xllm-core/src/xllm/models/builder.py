"""Named weights in, backend ops out."""

import torch
from attrs import evolve, frozen

from xllm.backend import Activation, Embedding, GatedActivation, Linear, Norm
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


@frozen
class Builder:
    backend: Backend
    weights: Weights
    prefix: str = ""

    def within(self, name: str) -> "Builder":
        return evolve(self, prefix=f"{self.prefix}{name}.")

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        return self.backend.embedding(self.weights.read({f"{self.prefix}{name}.weight": vocab_size}, width))

    def linear(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Linear:
        """One op for all the named projections of one input, their outputs side by side."""

        def joined(part: str, *width: int) -> torch.Tensor:
            return self.weights.read({f"{self.prefix}{name}.{part}": rows for name, rows in outputs.items()}, *width)

        return self.backend.linear(joined("weight", inputs), joined("bias") if bias else None)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return self.backend.norm(self.weights.read({f"{self.prefix}{name}.weight": width}), eps)

    def gated_activation(self, name: str) -> GatedActivation:
        if name not in _ACTIVATIONS:
            raise CheckpointError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
        return self.backend.gated_activation(_ACTIVATIONS[name])
