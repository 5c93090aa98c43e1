"""The model protocol."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from xllm.backend import StepInputs, StepOutputs
from xllm.models.kv_cache import KVCache


class NamedInput(NamedTuple):
    """An array `[rows, width]` that a step may carry in `StepInputs.named`."""

    width: int
    dtype: torch.dtype


class Model(Protocol):
    """What the worker needs of any model. Graphs take it to be a `torch.nn.Module` too.

    If it has `can_stop_early = True`, it follows `StepInputs.stops_early` and has `Decoder.finish`.
    """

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
        """`[rows, vocab_size]`, for some rows of the hidden states. It runs outside graphs."""
