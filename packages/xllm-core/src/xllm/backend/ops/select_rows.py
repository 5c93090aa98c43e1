"""A choice between two tensors, row by row. It puts images among a step's token embeddings."""

from collections.abc import Iterator
from typing import Protocol

import torch
from attrs import frozen
from torch import Tensor

from xllm.backend.cases import Call, Case, CaseData
from xllm.backend.device import Target
from xllm.backend.op import OpSpec


class SelectRows(Protocol):
    """`torch.where` for whole rows."""

    def __call__(self, mask: Tensor, chosen: Tensor, other: Tensor, /) -> Tensor:
        """The rows of `chosen` where the int32 `[rows, 1]` mask is not 0, and else of `other`.

        A row that is not taken may hold anything, NaN included.
        """


def select_rows(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(mask != 0, chosen, other)


@frozen
class SelectRowsSpec(OpSpec[SelectRows]):
    """For rows of any width."""

    name = "select_rows"

    def reference(self, target: Target) -> SelectRows:
        return select_rows

    @classmethod
    def cases(cls, data: CaseData) -> Iterator[Case]:
        calls = []
        for rows, width in [(1, 1), (7, 37), (33, 576)]:
            mask = data.integers(2, rows, 1)
            chosen = data.random(rows, width).masked_fill(mask == 0, torch.nan)
            calls.append(Call((mask, chosen, data.random(rows, width)), strided=True))
        yield Case("random rows", cls(), {}, calls)
