"""The model protocol."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from xllm.backend import StepInputs, StepOutputs
from xllm.models.kv_cache import KVCache


class NamedInput(NamedTuple):
    """An array `[rows, width]` that a step may carry in `StepInputs.named`."""

    width: int
    dtype: torch.dtype


class Model(Protocol):
    """What the worker needs of any model. Graphs take it to be a `torch.nn.Module` too."""

    @property
    def cache(self) -> KVCache:
        """What each layer keeps between steps, on this rank."""

    @property
    def named_inputs(self) -> Mapping[str, NamedInput]:
        """Those that it can take. A step carries only those that it needs."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def idle_parameters(self) -> int:
        """How many parameters a token does not use: those of the experts that it passes by."""

    def __call__(self, step: StepInputs, /) -> StepOutputs:
        """The forward pass: a hidden state for each row. It must be traceable."""

    def logits(self, hidden: Tensor, /) -> Tensor:
        """`[rows, vocab_size]`, for some rows of the hidden states. It is no part of a step."""


@runtime_checkable
class EarlyStoppingModel(Protocol):
    """A model that follows `StepInputs.stops_early`, if its layers allow."""

    can_stop_early: bool

    def finish(self, hidden: Tensor, step: StepInputs, rows: Tensor, /) -> StepOutputs:
        """The last layer, whose output need be right for these rows only."""
