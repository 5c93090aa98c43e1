"""The ops with which the ranks of one model exchange results. All ranks make the same calls in the same order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from xllm.backend.ops import Embedding


class Collectives(Protocol):
    def sum(self, x: Tensor, /) -> Tensor:
        """The sum of every rank's `x`, with the same bits on each. `x` may be overwritten."""

    def look_up(self, table: Embedding, tokens: Tensor, own: range, /) -> Tensor:
        """The rows for `tokens`, of which `table` has those in `own` and other ranks the rest."""

    def gather(self, x: Tensor, widths: list[int], /) -> Tensor:
        """Every rank's `x` side by side, each as wide as listed. It runs outside graphs."""
