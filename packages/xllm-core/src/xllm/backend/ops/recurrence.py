"""What the ops with a recurrent state have in common."""

from typing import Protocol

from torch import Tensor


class Recurrence(Protocol):
    """An op that carries a state from token to token, as `backend.state_plan` describes."""

    def __call__(self, plan: Tensor, states: Tensor, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The output, a row for each of the inputs', and the states.

        `states` is float32 and contiguous, with the spec's `slot_shape` after its first axis. It
        starts out as anything, and what a slot holds where is the op's own affair.
        """
