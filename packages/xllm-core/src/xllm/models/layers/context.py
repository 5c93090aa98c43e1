"""What a mixer is called with."""

import torch
from attrs import define
from torch import Tensor

from xllm.backend import Rope, StepInputs, state_plan
from xllm.backend.graphs import MROPE_POSITIONS
from xllm.backend.ops.recurrence import Recurrence
from xllm.models.kv_cache import LayerCache

SharedKeys = dict[int | str, tuple[Tensor, ...]]
"""What a step's layers leave for later ones.

Under its index, a layer whose cache they read has its keys and values before RoPE.
"""

_CHOSEN = "chosen"  # the latest choice of sparse attention


@define
class Context:
    """One layer's way to its RoPE and its KV cache or recurrent state, in one step."""

    step: StepInputs
    rope: Rope | None
    mrope: Rope | None
    """Takes the place of `rope` in a step whose positions have three axes."""
    cache: LayerCache | None
    shared: SharedKeys
    first_state: int

    def rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.mrope is not None:
            return self.mrope(q, k, self.step.named[MROPE_POSITIONS].T)
        if self.rope is not None:
            return self.rope(q, k, self.step.positions)
        return q, k

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        assert self.cache is not None, "this layer's spec declares no cache"
        return self.cache.attend(q, k, v, self.step, *sinks)

    def choose(self, q: Tensor, k: Tensor, weights: Tensor) -> None:
        """Choose the keys of sparse attention, for this layer and those that reuse its choice."""
        assert self.cache is not None, "this layer's spec declares no cache"
        self.shared[_CHOSEN] = (self.cache.choose(q, k, weights, self.step),)

    def attend_to_chosen(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v, *self.shared[_CHOSEN])

    def rotate_and_attend(self, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        """Both, in one op where the backend has that."""
        assert self.cache is not None, "this layer's spec declares no cache"
        owner = self.cache.shared_from
        if owner is not None and owner not in self.shared:
            self.shared[owner] = k.clone(), v  # RoPE may overwrite its inputs

        if self.rope is not None and self.mrope is None and not sinks:
            return self.cache.rotate_and_attend(q, k, v, self.step)
        q, k = self.rotate(q, k)
        return self.attend(q, k, v, *sinks)

    def shared_keys_and_values(self) -> tuple[Tensor, Tensor]:
        """For a layer with a `SharedCache`: what its owner has passed to `rotate_and_attend`.

        Passing them again stores the same values, so no backend needs an attention that only reads.
        """
        assert self.cache is not None, "this layer's spec declares no cache"
        assert self.cache.shared_from is not None, "this layer's cache is not shared"
        k, v = self.shared[self.cache.shared_from]
        return k.clone(), v

    def recur(self, op: Recurrence, state: int, *inputs: Tensor) -> Tensor:
        """Run an op on this layer's state array with that index."""
        plan = self.step.named.get(state_plan.STATE_PLAN)
        if plan is None:  # a made-up step, whose rows are then all padding
            plan = self.step.tokens.new_zeros(len(inputs[0]), state_plan.COLUMNS, dtype=torch.int32)

        index = self.first_state + state
        out, self.step.caches[index] = op(plan, self.step.caches[index], *inputs)
        return out
