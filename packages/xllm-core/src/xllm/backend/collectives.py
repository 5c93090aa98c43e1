"""Collectives: the ops with which the ranks of one model exchange results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from attrs import frozen

from xllm.backend.op import OpSpec

if TYPE_CHECKING:
    from torch import Tensor

    from xllm.backend.device import Target
    from xllm.backend.ops.linear import Embedding


class Collectives(Protocol):
    """The exchanges of one rank. All ranks make the same calls in the same order."""

    def sum(self, x: Tensor, /) -> Tensor:
        """The all-reduce of `x`, with the same bits on each rank. `x` may be overwritten."""

    def look_up(self, table: Embedding, tokens: Tensor, own: range, /) -> Tensor:
        """The rows for `tokens`, of which `table` has those in `own` and other ranks the rest."""

    def gather(self, x: Tensor, widths: list[int], /) -> Tensor:
        """Every rank's `x` side by side, each as wide as listed. It runs outside graphs."""


@frozen
class CollectivesSpec(OpSpec[Collectives]):
    """Collectives over a process group on the backend's own `Capabilities.collective`."""

    name = "collectives"
    methods = ("sum", "look_up", "gather")
    optional = True

    def reference(self, target: Target, group: Any) -> Collectives:
        from xllm.backend.reference.collectives import GroupCollectives

        return GroupCollectives(group)
