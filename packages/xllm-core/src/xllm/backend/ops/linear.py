"""Projections, and the token table, which is one too."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Protocol, get_args

import torch
from attrs import frozen
from torch import Tensor, nn
from torch.nn import functional

from xllm.backend.cases import ROW_COUNTS, Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.matrix import Codes, keep_matrix, keep_tensor, some_outputs, widened_part
from xllm.backend.quantized import BlockCode, Code, Quantized


class Linear(Protocol):
    """A projection."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """`x @ weight.T + bias`."""


class Embedding(Linear, Protocol):
    """A token table. Called like a `Linear` it is the tied output head, so it is stored once."""

    def lookup(self, tokens: Tensor, /) -> Tensor:
        """The rows of the table for int32 token ids."""


class Projection(nn.Module):
    """The reference's `Linear` and `Embedding`. A quantized weight is widened for each use."""

    def __init__(self, target: Target, weight: Tensor | Quantized, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = keep_matrix(weight, target)
        self.bias = None if bias is None else keep_tensor(bias, target)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight[:] if isinstance(self.weight, Codes) else self.weight
        return functional.linear(x, weight, self.bias)

    def lookup(self, tokens: Tensor) -> Tensor:
        if isinstance(self.weight, Codes):
            return self.weight[tokens]
        return functional.embedding(tokens, self.weight)


@frozen(kw_only=True)
class LinearSpec(OpSpec[Linear]):
    """A projection with an `[outputs, inputs]` weight."""

    name = "linear"

    inputs: int
    outputs: int
    gives_logits: bool = False
    """Whether it is a model's output head, where a backend should round as little as it can."""

    def reference(
        self, target: Target, weight: Tensor | Quantized, bias: Tensor | None = None
    ) -> Projection:
        return Projection(target, weight, bias)

    def probe(
        self, data: CaseData, rows: int, weight: Tensor | Quantized, bias: Tensor | None = None
    ) -> Iterator[Call]:
        judged = some_outputs(self.outputs)
        part = widened_part(weight, lambda matrix: matrix[judged])
        part_bias = None if bias is None else bias[judged].float()
        yield Call(
            (data.rows_for(weight, rows),),
            judge=partial(functional.linear, weight=part, bias=part_bias),
            judged=lambda out: out[:, judged],
        )

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        shapes = [(1, 1, False), (37, 83, True), (131, 17, False), (256, 320, True)]
        for inputs, outputs, biased in shapes:
            weight = data.weight(outputs, inputs)
            bias = data.weight(outputs) if biased else None
            yield _linear_case(f"{inputs} to {outputs}", data, weight, bias, ROW_COUNTS)

        # A last group that is short, one group for a whole row, and inputs out of order.
        for kind in get_args(Code):
            for inputs, group, shuffled in [(75, 32, False), (300, 300, False), (128, 64, True)]:
                codes = data.quantized(kind, group, 41, inputs, shuffled=shuffled)
                name = f"{kind} in groups of {group}"
                yield _linear_case(name, data, codes, data.weight(41), (1, 3, 22))
        for form in get_args(BlockCode):
            yield _linear_case(
                form, data, data.blocks(form, 256, 41, 352), data.weight(41), (1, 22)
            )

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        return _linear_case("16 rows", data, data.weight(4096, 2048), None, (16,))


def _linear_case(
    name: str,
    data: CaseData,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    row_counts: tuple[int, ...],
) -> Case:
    outputs, inputs = weight.shape
    calls = [Call((data.rows_for(weight, rows),), strided=rows == 3) for rows in row_counts]
    spec = LinearSpec(inputs=inputs, outputs=outputs)
    return Case(name, spec, {"weight": weight, "bias": bias}, calls, multiplies=True)


@frozen(kw_only=True)
class EmbeddingSpec(LinearSpec):
    """A token table with a row for each of `outputs` tokens."""

    name = "embedding"
    methods = ("__call__", "lookup")

    def probe(
        self, data: CaseData, rows: int, weight: Tensor | Quantized, bias: Tensor | None = None
    ) -> Iterator[Call]:
        yield from super().probe(data, rows, weight)
        yield Call(
            (some_outputs(self.outputs).int(),),
            through=attrgetter("lookup"),
            judge=lambda tokens: widened_part(weight, lambda table: table[tokens]),
        )

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        tables: dict[str, Tensor | Quantized] = {
            "67 tokens of width 37": data.weight(67, 37),
            "257 tokens of width 128": data.weight(257, 128),
        }
        for kind in get_args(Code):
            tables[f"a table in {kind}"] = data.quantized(kind, 32, 41, 75)
        tables["a table in q6_k"] = data.blocks("q6_k", 256, 41, 352)

        for name, table in tables.items():
            vocab_size, width = table.shape
            first_and_last = torch.tensor([0, vocab_size - 1], dtype=torch.int32)
            tokens = torch.cat([first_and_last, data.integers(vocab_size, 31)])
            lookup = Call((tokens,), through=attrgetter("lookup"))
            calls = [lookup, Call((data.rows_for(table, 5),))]
            spec = cls(inputs=width, outputs=vocab_size)
            yield Case(name, spec, {"weight": table}, calls, multiplies=True)

    @classmethod
    def benchmark(cls, data: CaseData) -> Case:
        spec = cls(inputs=1024, outputs=16384)
        weights = {"weight": data.weight(16384, 1024)}
        return Case("as the head", spec, weights, [Call((data.random(4, 1024),))])
