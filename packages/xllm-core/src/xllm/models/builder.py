"""Named weights in, backend ops out."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import TypeVar, cast

import numpy as np
import torch
from attrs import Factory, evolve, frozen
from numpy.typing import NDArray
from torch import Tensor, nn

from xllm.backend import (
    Activation,
    Code,
    Collectives,
    Embedding,
    GroupedMatmul,
    Linear,
    Norm,
    Quantized,
    Router,
    RouterSpec,
)
from xllm.backend.active import Backend
from xllm.backend.ops.layer_norm import LayerNormSpec
from xllm.backend.ops.quantize import QuantizerSpec
from xllm.backend.ops.scale_columns import ScaleColumnsSpec
from xllm.backend.quantized import BLOCK_FORMATS
from xllm.checkpoint.quantize import Matrix, arranged, quantize_with, warn_of_widening, widened
from xllm.checkpoint.weights import Part, Tally, Weights
from xllm.errors import CheckpointError
from xllm.models.balancing import Balanced, balance
from xllm.models.lora import Adapters
from xllm.models.sharding import (
    RowParallel,
    Shard,
    Split,
    VocabParallel,
    held_ranges,
    held_size,
    whole_size,
)
from xllm.models.sharding import Size as Size

_Op = TypeVar("_Op")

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
    """Makes a layer's ops from the checkpoint's tensors, quantized and sharded as asked."""

    backend: Backend
    weights: Weights
    quantization: Code | None = None
    """For the matrices that the checkpoint has not quantized itself."""
    shard: Shard = Factory(Shard)
    collectives: Collectives | None = None
    """`None` with one rank."""
    adapters: Adapters | None = None
    """With these, projections and tables take the LoRA update of each row's adapter."""
    prefix: str = ""
    input_sizes: NDArray[np.float64] | None = None
    """The root mean square of each input of the matrix that is built, if it was measured."""

    def within(self, name: str) -> "Builder":
        return evolve(self, prefix=f"{self.prefix}{name}.")

    def unquantized(self) -> "Builder":
        return evolve(self, quantization=None)

    def replicated(self) -> "Builder":
        """A builder that splits nothing, as if this rank were the only one."""
        return evolve(self, shard=Shard(), collectives=None)

    def read(
        self, rows: Mapping[str, Size], *width: Size, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The named tensors one below the other, valid until the next read."""
        matrix = self._read(rows, *width, dtype=dtype)
        return widened(matrix).to(dtype or self.backend.target.dtype)

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        """A table that is split by vocabulary."""
        table = self._table(name, vocab_size, width)
        may_balance = self.collectives is None  # they look tokens up in the backend's own op
        rows = self._op(
            self.backend.embedding,
            table,
            self._table_kind,
            self.weights.tables,
            may_balance=may_balance,
        )
        op = self._vocab_parallel(rows, vocab_size)
        if self.adapters is None:
            return op
        return self.adapters.table(op, self.prefix + name, (vocab_size, width), self.weights.tied)

    def head(self, name: str, vocab_size: int, width: int) -> Linear:
        """Likewise. Every rank gets all the logits."""
        table = self._table(name, vocab_size, width)
        rows = self._op(self.backend.output_head, table, self._table_kind)
        op = self._vocab_parallel(cast(Embedding, rows), vocab_size)
        return self._adapted(op, width, {name: vocab_size})

    def linear(
        self,
        inputs: Size,
        outputs: Mapping[str, Size],
        *,
        bias: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        """One op for all the named projections of one input.

        Their outputs lie side by side, or in `order`, which counts this rank's only.
        With split inputs, the result is summed over the ranks.
        """
        collectives = self.collectives if isinstance(inputs, Split) else None
        adds_bias = bias and not (collectives and self.shard.rank > 0)  # once in a sum

        runs = self._alike(outputs)
        ops = [
            self._projection(inputs, run, adds_bias, own_order)
            for run, own_order in zip(runs, _own_orders(order, runs), strict=True)
        ]
        op = self._adapted(reduce(SideBySide, ops), inputs, outputs, order)
        return RowParallel(op, collectives) if collectives else op

    def experts(
        self,
        names: tuple[str, ...],
        count: Size,
        outputs: Size,
        inputs: Size,
        activation: Activation | None = None,
    ) -> GroupedMatmul:
        """One op for a projection in each expert. Nothing is summed over the ranks here.

        A name with `{}` is each expert's own matrix, and several share `outputs` equally.
        A name without is a stack of all the experts' matrices.
        """
        held = [expert for run in held_ranges(count) for expert in run]
        if "{}" in names[0]:
            matrices = {
                f"{name.format(expert)}.weight": outputs // len(names)
                for expert in held
                for name in names
            }
            flat = self._read(matrices, inputs)
            weight = arranged(flat, lambda rows: rows.view(len(held), -1, rows.shape[-1]))
        else:
            weight = self._read({f"{names[0]}.weight": count}, outputs, inputs)

        is_partial = len(held) < whole_size(count)
        make = partial(self.backend.grouped_matmul, activation=activation, partial=is_partial)
        return self._op(make, weight, self.quantization, self.weights.experts)

    def router(self, spec: RouterSpec, bias: str | None) -> Router:
        if bias is None:
            return self.backend.router(spec, torch.zeros(spec.experts))
        return self.backend.router(spec, self.read({bias: spec.experts}, dtype=torch.float32))

    def norm(
        self, name: str, width: int, eps: float, offset: float = 0.0, order: Tensor | None = None
    ) -> Norm:
        """`order` is that of its input's channels, if a projection has changed it."""
        return self.backend.norm(self._channels(f"{name}.weight", width, offset, order), eps)

    def layer_norm(
        self,
        name: str,
        width: int,
        eps: float,
        offset: float = 0.0,
        order: Tensor | None = None,
        *,
        bias: bool = True,
    ) -> Norm:
        weight = self._channels(f"{name}.weight", width, offset, order)
        shift = self._channels(f"{name}.bias", width, 0.0, order) if bias else None
        return self.backend.make(LayerNormSpec(width=width, eps=eps), weight=weight, bias=shift)

    def _channels(self, name: str, width: int, offset: float, order: Tensor | None) -> Tensor:
        """A norm's value for each channel."""
        values = self.read({name: width}, dtype=torch.float32) + offset
        if order is not None:
            values = values[order]
        return values.to(self.backend.target.activation_dtype)

    def _adapted(
        self, op: Linear, inputs: Size, outputs: Mapping[str, Size], order: Tensor | None = None
    ) -> Linear:
        if self.adapters is None:
            return op
        named = {self.prefix + name: size for name, size in outputs.items()}
        return self.adapters.linear(op, inputs, named, order)

    def _alike(self, outputs: Mapping[str, Size]) -> list[dict[str, Size]]:
        """The runs of projections that the checkpoint has quantized in the same way."""
        runs = itertools.groupby(
            outputs, lambda name: self.weights.form(f"{self.prefix}{name}.weight")
        )
        return [{name: outputs[name] for name in names} for _, names in runs]

    def _projection(
        self, inputs: Size, outputs: Mapping[str, Size], bias: bool, order: Tensor | None
    ) -> Linear:
        weight = self._read(_suffixed(outputs, "weight"), inputs)
        biases = self.read(_suffixed(outputs, "bias")) if bias else None
        if order is not None:
            weight = arranged(weight, lambda rows: rows[order])
            biases = None if biases is None else biases[order]
        return self._op(partial(self.backend.linear, bias=biases), weight, self.quantization)

    def _read(
        self, rows: Mapping[str, Size], *width: Size, dtype: torch.dtype | None = None
    ) -> Matrix:
        parts = [
            part
            for name, count in rows.items()
            for part in _parts(self.prefix + name, (count, *width))
        ]
        return self.weights.read(parts, dtype)

    def _table(self, name: str, vocab_size: int, width: int) -> Matrix:
        return self._read({f"{name}.weight": self.shard.vocabulary(vocab_size)}, width)

    @property
    def _table_kind(self) -> Code | None:
        """Never below 8 bits, since its errors go straight into the logits."""
        return "int8" if self.quantization else None

    def _vocab_parallel(self, rows: Embedding, vocab_size: int) -> Embedding:
        if self.collectives is None:
            return rows
        return VocabParallel(rows, vocab_size, self.shard, self.collectives)

    def _op(
        self,
        make: Callable[[Matrix], _Op],
        weight: Matrix,
        kind: Code | None,
        tally: Tally | None = None,
        *,
        may_balance: bool = True,
    ) -> _Op:
        """A matrix's op. Small floats and GGUF's blocks are widened if the backend lacks them."""
        dtype = self.backend.target.dtype
        not_held = {"fp8", "mxfp4", *BLOCK_FORMATS} - self.backend.capabilities.features
        if isinstance(weight, Quantized) and weight.kind in not_held:
            warn_of_widening(f"backend {self.backend.name} has no kernels for {weight.kind}")
            weight = weight.widened().to(dtype)
        factors = None
        if kind and isinstance(weight, Tensor):
            weight, factors = self._quantize(weight, kind, may_balance=may_balance)

        self.weights.bytes_saved += math.prod(weight.shape) * dtype.itemsize - weight.nbytes
        (tally or self.weights.projections).add(weight)
        if factors is None:
            return make(weight)
        scale_columns = self.backend.make(ScaleColumnsSpec(), factors=factors)
        return cast(_Op, Balanced(make(weight), scale_columns))

    def _quantize(
        self, weight: Tensor, kind: Code, *, may_balance: bool
    ) -> tuple[Quantized, Tensor | None]:
        """The matrix, and the factors for its inputs if it was balanced.

        That costs a launch, which an accelerator spends only where the columns are far from even.
        """
        quantizer = self.backend.make(QuantizerSpec(kind=kind))
        columns = balance(quantizer.column_squares(weight.flatten(end_dim=-2)), self.input_sizes)
        is_cheap_and_pays = kind == "int4" and self.backend.capabilities.on_host
        pays = is_cheap_and_pays or self.input_sizes is not None or not columns.is_nearly_even
        if may_balance and pays:
            quantized = quantize_with(quantizer, weight, 1 / columns.factors, columns.importance)
            return quantized, columns.factors

        ones = torch.ones(weight.shape[-1])
        return quantize_with(quantizer, weight, ones, ones), None


class SideBySide(nn.Module):
    """Two projections of one input, whose weights are quantized differently and so stay apart."""

    def __init__(self, left: Linear, right: Linear) -> None:
        super().__init__()
        self.left = left
        self.right = right

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.left(x), self.right(x)], dim=-1)


def _own_orders(order: Tensor | None, runs: list[dict[str, Size]]) -> list[Tensor | None]:
    """Each run's part of an order, which must move no row from one run to another."""
    if order is None or len(runs) == 1:
        return [order] * len(runs)
    parts = order.split_with_sizes([sum(map(held_size, run.values())) for run in runs])
    assert all(part.max() - part.min() < len(part) for part in parts)
    return [part - part.min() for part in parts]


def _suffixed(sizes: Mapping[str, Size], suffix: str) -> dict[str, Size]:
    return {f"{name}.{suffix}": size for name, size in sizes.items()}


def _parts(name: str, sizes: tuple[Size, ...]) -> list[Part]:
    """The pieces of a tensor that this rank reads."""
    shape = tuple(whole_size(size) for size in sizes)
    if len(sizes) > 1 and len(held_ranges(sizes[-1])) > 1:
        raise CheckpointError(f"the inputs of {name} are split into more than one range")
    return [
        Part(name, shape, tuple(slice(run.start, run.stop) for run in runs))
        for runs in itertools.product(*(held_ranges(size) for size in sizes))
    ]
