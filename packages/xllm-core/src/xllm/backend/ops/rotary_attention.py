"""RoPE and attention as one op, for backends that can rotate while they store."""

from typing import Any, Protocol

from attrs import frozen
from torch import Tensor, nn

from xllm.backend.attention import Attention
from xllm.backend.device import Target
from xllm.backend.op import OpSpec
from xllm.backend.ops.rope import Rope


class RotaryAttend(Protocol):
    """A `Rope` and then `Attention.attend`."""

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        cache: Any,
        plan: Any,
        /,
    ) -> tuple[Tensor, Any]: ...


class RotateThenAttend(nn.Module):
    """The reference's `RotaryAttend`: one after the other."""

    def __init__(self, attention: Attention, rope: Rope) -> None:
        super().__init__()
        self.attention = attention
        self.rope = rope

    def forward(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cache: Any, plan: Any
    ) -> tuple[Tensor, Any]:
        q, k = self.rope(q, k, positions)
        return self.attention.attend(layer, q, k, v, cache, plan)


@frozen
class RotaryAttentionSpec(OpSpec[RotaryAttend]):
    """The fusion of two ops that exist already. The kit's `model` check covers it."""

    name = "rotary_attention"
    optional = True

    def reference(self, target: Target, attention: Attention, rope: Rope) -> RotaryAttend:
        return RotateThenAttend(attention, rope)
