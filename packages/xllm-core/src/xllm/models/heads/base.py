"""What all draft heads share.

A head's row at position `p` pairs a *state* with the token at `p + 1`, and gives the next state,
whose logits are for the token at `p + 2`. The first state comes from the model's row at `p`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from xllm.backend import StepInputs, StepOutputs
from xllm.backend.graphs import DRAFT_STATES, TARGET_STATES
from xllm.checkpoint.config import CheckpointConfig
from xllm.models.builder import Builder
from xllm.models.decoder import Block, Decoder, idle_parameters
from xllm.models.kv_cache import KVCache
from xllm.models.model import NamedInput
from xllm.models.spec import LayerSpec


class DraftHead(nn.Module, ABC):
    """A `Model` whose hidden states are those states. It runs two kinds of step.

    One with `TARGET_STATES` follows a step of the model: it only stores keys and values, and
    returns each row's first state. One with `DRAFT_STATES` is a round of drafting.
    """

    block: Block

    def __init__(
        self, target: Decoder, cache: KVCache, width: int, target_layers: tuple[int, ...] = ()
    ) -> None:
        """`TARGET_STATES` is the final hidden state, and then the inputs of `target_layers`."""
        super().__init__()
        self.cache = cache
        self.vocab_size = target.vocab_size
        self.hidden_size = width
        self.logit_count = target.vocab_size
        """How many logits it computes."""
        self.table_rows = 0
        """Of the token tables that it does not share with the model."""

        target.expose(target_layers)
        target_width = (1 + len(target_layers)) * target.hidden_size
        dtype = cache.backend.target.activation_dtype
        self.named_inputs = {
            TARGET_STATES: NamedInput(target_width, dtype),
            DRAFT_STATES: NamedInput(width, dtype),
        }

    @abstractmethod
    def first_state(self, target_states: Tensor) -> Tensor: ...

    @abstractmethod
    def mix(self, state: Tensor, step: StepInputs) -> tuple[Tensor, Tensor | None]:
        """All up to the end of attention, as the two terms that the block's MLP takes."""

    @abstractmethod
    def next_state(self, x: Tensor, residual: Tensor) -> Tensor:
        """From the two terms that the MLP gives."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    def forward(self, step: StepInputs) -> StepOutputs:
        step = step._replace(caches=list(step.caches))
        if DRAFT_STATES in step.named:
            assert self.block.mlp is not None
            x, residual = self.mix(step.named[DRAFT_STATES], step)
            x, residual = self.block.mlp(x, residual)
            return StepOutputs(self.next_state(x, residual), step.caches)

        state = self.first_state(step.named[TARGET_STATES])
        self.mix(state, step)
        return StepOutputs(state, step.caches)

    @property
    def idle_parameters(self) -> int:
        return idle_parameters(self)


class HeadSpec(NamedTuple):
    """A draft head that has yet to be built."""

    checkpoint: CheckpointConfig
    """With its weights."""
    layer: LayerSpec
    make: Callable[[Decoder, Builder, KVCache], DraftHead]
    """For this model."""
