"""A model whose matrices are read and quantized later than its structure is built."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from attrs import Factory, evolve, frozen
from numpy.typing import NDArray
from torch import Tensor, nn

from xllm.backend import Embedding, GroupedMatmul, Linear
from xllm.models.builder import Builder, Size

_Make = Callable[[NDArray[np.float64] | None], Any]


class DeferredOp(nn.Module):
    """An op that is made by `build`, or else by its first call, whose input then calibrates it."""

    def __init__(self, make: _Make, *, calibrates: bool) -> None:
        super().__init__()
        self._make: _Make | None = make
        self._calibrates = calibrates
        self.op: Any = None

    def build(self, x: Tensor | None = None) -> None:
        if self._make is None:
            return
        input_sizes = None
        if x is not None and self._calibrates:
            input_sizes = np.sqrt(np.square(x.double().numpy()).mean(0))
        self.op = self._make(input_sizes)
        self._make = None  # which lets go of the checkpoint

    def forward(self, x: Tensor, *others: Tensor) -> Any:
        self.build(x)
        return self.op(x, *others)

    def lookup(self, tokens: Tensor) -> Any:
        self.build()
        return self.op.lookup(tokens)


@frozen
class DeferringBuilder(Builder):
    """A builder that reads no matrix, but lists an op for each in `deferred`."""

    deferred: list[DeferredOp] = Factory(list)
    table: Embedding | None = None
    """Another model's token table, to use in place of one of its own."""

    def embedding(self, name: str, vocab_size: int, width: int) -> Embedding:
        if self.table and name == "embed_tokens":  # Gemma 4 has a second table
            return self.table
        return self._defer(Builder.embedding, name, vocab_size, width)

    def head(self, name: str, vocab_size: int, width: int) -> Linear:
        return self._defer(Builder.head, name, vocab_size, width, calibrates=True)

    def linear(self, inputs: Size, outputs: Mapping[str, Size], **options: Any) -> Linear:
        return self._defer(partial(Builder.linear, **options), inputs, outputs, calibrates=True)

    def experts(self, *arguments: Any, **options: Any) -> GroupedMatmul:
        return self._defer(partial(Builder.experts, **options), *arguments)

    def build_all(self) -> None:
        for op in self.deferred:
            op.build()

    def _defer(
        self, method: Callable[..., Any], *arguments: Any, calibrates: bool = False
    ) -> DeferredOp:
        build = evolve(self, deferred=[])  # or ops that are never built would form a cycle
        op = DeferredOp(
            lambda input_sizes: method(evolve(build, input_sizes=input_sizes), *arguments),
            calibrates=calibrates,
        )
        self.deferred.append(op)
        return op
