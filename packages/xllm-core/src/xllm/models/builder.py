"""Named weights in, backend ops out."""

import math

import torch
from attrs import evolve, frozen
from torch import Tensor

from xllm.backend import (
    Activation,
    Code,
    Embedding,
    GroupedMatmul,
    Linear,
    Norm,
    Quantized,
    Router,
    RouterSpec,
)
from xllm.backend.active import Backend
from xllm.checkpoint.quantize import Matrix, arranged, quantize, widened
from xllm.checkpoint.weights import Part, Weights
from xllm.errors import CheckpointError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise CheckpointError(
            f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


@frozen
class Builder:
    backend: Backend
    weights: Weights
    quantization: Code | None = None
    """For the matrices that the checkpoint has not quantized itself."""
    prefix: str = ""

    def within(self, name: str) -> "Builder":
        return evolve(self, prefix=f"{self.prefix}{name}.")

    def unquantized(self) -> "Builder":
        return evolve(self, quantization=None)

    def read(self, rows: dict[str, int], *width: int, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors one below the other, valid until the next read."""
        return widened(self._read(rows, *width, dtype=dtype)).to(dtype or self.backend.target.dtype)

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        return self.backend.embedding(self._table(name, vocab_size, width))

    def head(self, name: str, vocab_size: int, width: int) -> Linear:
        return self.backend.linear(self._table(name, vocab_size, width))

    def linear(
        self,
        inputs: int,
        outputs: dict[str, int],
        *,
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        """One op for all the named projections of one input: their outputs side by side, or in this order."""
        weight = self._read({f"{name}.weight": rows for name, rows in outputs.items()}, inputs)
        biases = (
            self.read({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None
        )
        if order is not None:
            weight, biases = (
                arranged(weight, lambda x: x[order]),
                None if biases is None else biases[order],
            )
        return self.backend.linear(self._stored(weight, self.quantization), biases)

    def experts(
        self,
        names: tuple[str, ...],
        count: int,
        outputs: int,
        inputs: int,
        activation: Activation | None = None,
    ) -> GroupedMatmul:
        """A name with `{}` is each expert's own matrix, of which several go side by side. One without is a stack."""
        if "{}" in names[0]:
            each = {
                f"{name.format(i)}.weight": outputs // len(names)
                for i in self.held(count)
                for name in names
            }
            weight = arranged(
                self._read(each, inputs), lambda x: x.view(len(self.held(count)), -1, x.shape[-1])
            )
        else:
            weight = self._read({f"{names[0]}.weight": count}, outputs, inputs)
        partial = len(self.held(count)) < count
        return self.backend.grouped_matmul(
            self._stored(weight, self.quantization), activation, partial
        )

    def router(self, spec: RouterSpec, bias: str | None) -> Router:
        biases = (
            self.read({bias: spec.experts}, dtype=torch.float32)
            if bias
            else torch.zeros(spec.experts)
        )
        return self.backend.router(spec, biases)

    def norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> Norm:
        weight = self.read({f"{name}.weight": width}, dtype=torch.float32) + offset
        return self.backend.norm(weight.to(self.backend.target.activation_dtype), eps)

    def held(self, experts: int) -> range:
        """The experts that this device has."""
        return range(experts)

    def parts(self, name: str, shape: tuple[int, ...]) -> list[Part]:
        """What this device reads when a model asks for this tensor."""
        return [Part(name, shape)]

    def _read(self, rows: dict[str, int], *width: int, dtype: torch.dtype | None = None) -> Matrix:
        parts = [
            part
            for name, count in rows.items()
            for part in self.parts(self.prefix + name, (count, *width))
        ]
        return self.weights.read(parts, dtype)

    def _table(self, name: str, vocab_size: int, width: int) -> Matrix:
        """Never below 8 bits, since its errors go straight into the logits."""
        return self._stored(
            self._read({f"{name}.weight": vocab_size}, width), "int8" if self.quantization else None
        )

    def _stored(self, weight: Matrix, kind: Code | None) -> Matrix:
        """The form that the backend gets. Not every device can hold FP8, so that is widened unless it asks for it."""
        dtype = self.backend.target.dtype
        if (
            isinstance(weight, Quantized)
            and weight.kind == "fp8"
            and "fp8" not in self.backend.capabilities.features
        ):
            weight = weight.widened().to(dtype)
        if kind and isinstance(weight, Tensor):
            weight = quantize(weight, kind)
        self.weights.bytes_saved += math.prod(weight.shape) * dtype.itemsize - weight.nbytes
        return weight
