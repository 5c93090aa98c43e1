"""The ops that models are written in.

Activations are `[rows, width]`, with contiguous rows that may be strided. Callers use an op's
return value. A norm may overwrite its residual and RoPE its inputs; other ops leave theirs alone.
Between ops, models use views, `reshape`, `cat`, `+`, and `*` by a number.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol

from attrs import frozen

if TYPE_CHECKING:
    from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]
"""`gelu` is the exact form. One never stands in for another."""


@frozen(kw_only=True)
class LinearSpec:
    inputs: int
    outputs: int


@frozen(kw_only=True)
class GroupedSpec:
    experts: int
    inputs: int
    outputs: int
    """Of the product. With an activation, the op's result is half as wide."""
    activation: Activation | None
    partial: bool = False
    """Whether rows for other devices' experts follow the counted ones. The feature `expert_parallel`."""


@frozen(kw_only=True)
class RouterSpec:
    """Each row goes to the `chosen` experts whose score plus bias is highest, and is weighted by their scores."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    """Whether the chosen scores are made to add up to 1, before `scale` multiplies them."""
    scale: float = 1.0
    groups: int = 1
    """Experts come from the best `chosen_groups` of these, each judged by the sum of its best `group_judges`."""
    chosen_groups: int = 1
    group_judges: int = 1
    held: range | None = None
    """With the feature `expert_parallel`, the experts on this device. Only they are counted and combined."""


@frozen(kw_only=True)
class NormSpec:
    width: int
    eps: float


@frozen(kw_only=True)
class RopeSpec:
    head_size: int


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor:
        """`x @ weight.T + bias`."""


class Embedding(Linear, Protocol):
    """A token table. Called like a `Linear` it is the tied output head, so it is stored once."""

    def lookup(self, tokens: Tensor, /) -> Tensor:
        """The rows of the table for int32 token ids."""


class GroupedMatmul(Protocol):
    def __call__(self, x: Tensor, counts: Tensor, /) -> Tensor:
        """The first `counts[0]` rows times expert 0's weight, the next `counts[1]` times expert 1's, and so on.

        Then the gated activation, if there is one. `counts` is int32, stays on the device, may hold
        zeros, and adds up to the rows unless the spec is `partial`, when the other rows' results may be anything.
        """


class Router(Protocol):
    def dispatch(self, x: Tensor, logits: Tensor, /) -> tuple[Tensor, Tensor, Any]:
        """A copy of each row for each of its experts, sorted by expert; the counts; and what `combine` needs."""

    def combine(self, y: Tensor, routes: Any, /) -> Tensor:
        """For each original row, the weighted sum of its experts' results."""


class Norm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None, /) -> tuple[Tensor, Tensor]:
        """The RMSNorm of `x + residual`, and that sum."""


class Rope(Protocol):
    def __call__(self, q: Tensor, k: Tensor, positions: Tensor, /) -> tuple[Tensor, Tensor]:
        """Rotate channel `i` of each head with channel `i + head_size / 2`."""


class GatedActivation(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor:
        """The activation of each row's first half, times its second half."""
