"""A mixture of experts, in the place of an MLP."""

from collections.abc import Callable
from functools import partial
from typing import final

from attrs import evolve
from torch import Tensor, nn

from xllm.backend import RouterSpec
from xllm.backend.ops.gate import GateSpec
from xllm.models.builder import Builder, activation_named
from xllm.models.sharding import Split
from xllm.models.spec import Design

ExpertsFactory = Callable[[Design, Builder, Split, Split], nn.Module]
"""Makes this rank's experts from their count and inner channels.

They are called with rows that are sorted by expert, and each expert's count of them.
"""

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Experts(nn.Module):
    """Experts that are each an MLP. The options are those of `Mixture`."""

    def __init__(
        self,
        design: Design,
        build: Builder,
        count: Split,
        inner: Split,
        *,
        matrices: tuple[str, ...] = _PROJECTIONS,
        squared_relu: bool = False,
        latent_size: int | None = None,
    ) -> None:
        super().__init__()
        width = latent_size or design.config.hidden_size
        stacked = len(matrices) == 2
        names = matrices if stacked else tuple(f"experts.{{}}.{name}" for name in matrices)

        self.squared_relu = squared_relu
        if squared_relu:
            self.relu_gate = build.backend.make(GateSpec(function="relu"))
            self.gate_up = build.experts(names[1:2], count, inner, width)
        else:
            activation = activation_named(design.activation)
            self.gate_up = build.experts(names[:-1], count, inner + inner, width, activation)
        self.down = build.experts(names[-1:], count, width, inner)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        rows = self.gate_up(rows, counts)
        if self.squared_relu:
            rows = self.relu_gate(rows, rows)
        return self.down(rows, counts)


@final
class Mixture(nn.Module):
    """Routed experts, each a gated MLP, and perhaps a shared one that every token uses.

    `matrices` names each expert's gate, up and down projections. Two names are stacks of all
    the experts' instead: gate with up, and down. With `squared_relu` an expert has no gate.
    With a `latent_size` the experts are that wide, and their input is passed beside the router's.
    `experts` makes experts of another kind. `bias` only sways the choice of experts, while a
    `gate_bias` is added to the router's logits.
    """

    def __init__(
        self,
        design: Design,
        build: Builder,
        spec: RouterSpec,
        inner_size: int,
        *,
        gate: str = "gate",
        gate_bias: bool = False,
        matrices: tuple[str, ...] = _PROJECTIONS,
        bias: str | None = None,
        shared: nn.Module | None = None,
        squared_relu: bool = False,
        latent_size: int | None = None,
        experts: ExpertsFactory | None = None,
    ) -> None:
        super().__init__()
        width = design.config.hidden_size
        count, inner = build.shard.experts(spec.experts, inner_size)
        if build.shard.ep_size > 1:
            spec = evolve(spec, held=count.held[0])
        self.gate = build.unquantized().linear(width, {gate: spec.experts}, bias=gate_bias)
        self.router = build.router(spec, bias)

        usual = partial(
            Experts, matrices=matrices, squared_relu=squared_relu, latent_size=latent_size
        )
        self.experts = (experts or usual)(design, build, count, inner)
        self.shared = shared
        self.collectives = build.collectives

        per_expert = (2 if squared_relu else 3) * (latent_size or width) * inner_size
        self.idle_parameters = per_expert * (spec.experts - spec.chosen)

    def forward(self, x: Tensor, latent: Tensor | None = None) -> Tensor:
        mixed = self.routed(x if latent is None else latent, self.gate(x))
        return mixed if self.shared is None else mixed + self.shared(x)

    def routed(self, x: Tensor, logits: Tensor) -> Tensor:
        """The weighted sum of the results of the experts that these logits choose."""
        rows, counts, routes = self.router.dispatch(x, logits)
        mixed = self.router.combine(self.experts(rows, counts), routes)
        return self.collectives.sum(mixed) if self.collectives else mixed
